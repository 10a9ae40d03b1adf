CREATE TABLE vendor (id INTEGER PRIMARY KEY, name TEXT, country TEXT);
INSERT INTO vendor VALUES
  (1, 'Linden', 'JP'),
  (2, 'Jade', 'EG'),
  (3, 'Clover', 'EG'),
  (4, 'Ridge', 'AU'),
  (5, 'Pearl', 'EG'),
  (6, 'Cedar', 'JP'),
  (7, 'Thorn', 'JP');

CREATE TABLE drink (
  id INTEGER PRIMARY KEY, label TEXT, size TEXT, flavor TEXT, price INTEGER, sugar INTEGER,
  vendor_id INTEGER REFERENCES vendor (id)
);
INSERT INTO drink VALUES
  (1, 'Rowan', 'medium', 'CARAMEL', 32, 54, 3),
  (2, 'Robin', 'small', 'STRAWBERRY', 94, 64, 6),
  (3, 'Harbor', 'large', 'VANILLA', 10, 41, 2),
  (4, 'Amber', 'small', 'STRAWBERRY', 77, 18, 4),
  (5, 'Lark', 'small', 'VANILLA', 61, 11, 6),
  (6, 'Sparrow', 'medium', 'VANILLA', 37, 85, 3),
  (7, 'Iris', 'large', 'CARAMEL', 67, 60, 7),
  (8, 'Sage', 'small', 'STRAWBERRY', 19, 56, 7),
  (9, 'Vale', 'small', 'CARAMEL', 35, 49, 3),
  (10, 'Pearl', 'medium', 'VANILLA', 22, 28, 4),
  (11, 'Wren', 'medium', 'CARAMEL', 15, 10, 2),
  (12, 'Ember', 'small', 'VANILLA', 59, 73, 1),
  (13, 'Ridge', 'medium', 'CARAMEL', 25, 19, 7),
  (14, 'Clover', 'small', 'STRAWBERRY', 39, 34, 3),
  (15, 'Opal', 'large', 'CARAMEL', 92, 68, 5),
  (16, 'Hazel', 'medium', 'STRAWBERRY', 64, 21, 7),
  (17, 'Quartz', 'large', 'STRAWBERRY', 74, 39, 1),
  (18, 'Olive', 'medium', 'STRAWBERRY', 26, 87, 5),
  (19, 'Pine', 'large', 'STRAWBERRY', 41, 81, 3),
  (20, 'Juniper', 'large', 'STRAWBERRY', 52, 84, 2),
  (21, 'Slate', 'large', 'CARAMEL', 60, 79, 1),
  (22, 'Onyx', 'medium', 'VANILLA', 23, 62, 2);
