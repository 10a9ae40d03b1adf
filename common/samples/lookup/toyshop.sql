CREATE TABLE supplier (id INTEGER PRIMARY KEY, name TEXT, region TEXT);
INSERT INTO supplier VALUES
  (1, 'Juniper', 'C'),
  (2, 'Ridge', 'C'),
  (3, 'Opal', 'E'),
  (4, 'Sage', 'W'),
  (5, 'Aspen', 'E'),
  (6, 'Quartz', 'W'),
  (7, 'Coral', 'C');

CREATE TABLE toy (
  id INTEGER PRIMARY KEY, label TEXT, priority TEXT, material TEXT, stock INTEGER, price INTEGER,
  supplier_id INTEGER REFERENCES supplier (id)
);
INSERT INTO toy VALUES
  (1, 'Iris', 'urgent', 'WOOD', 77, 10, 5),
  (2, 'Hazel', 'low', 'COTTON', 94, 83, 7),
  (3, 'Ember', 'normal', 'WOOD', 61, 60, 1),
  (4, 'Birch', 'normal', 'COTTON', 87, 70, 7),
  (5, 'Juniper', 'low', 'WOOD', 21, 35, 5),
  (6, 'Brook', 'urgent', 'PLASTIC', 90, 45, 6),
  (7, 'Opal', 'low', 'COTTON', 36, 50, 6),
  (8, 'Moss', 'urgent', 'WOOD', 75, 89, 4),
  (9, 'Reed', 'low', 'PLASTIC', 89, 90, 3),
  (10, 'Clover', 'low', 'COTTON', 38, 41, 1),
  (11, 'Rowan', 'urgent', 'PLASTIC', 47, 21, 2),
  (12, 'Pearl', 'urgent', 'WOOD', 97, 54, 3),
  (13, 'Maple', 'low', 'WOOD', 15, 39, 6),
  (14, 'Marsh', 'normal', 'COTTON', 33, 68, 1),
  (15, 'Sparrow', 'normal', 'PLASTIC', 31, 76, 6),
  (16, 'Wren', 'normal', 'WOOD', 59, 53, 2),
  (17, 'Amber', 'low', 'COTTON', 53, 32, 6),
  (18, 'Grove', 'normal', 'PLASTIC', 32, 67, 7),
  (19, 'Ridge', 'urgent', 'PLASTIC', 51, 57, 6),
  (20, 'Onyx', 'low', 'PLASTIC', 43, 11, 7),
  (21, 'Linden', 'normal', 'PLASTIC', 29, 30, 4),
  (22, 'Pine', 'urgent', 'WOOD', 46, 95, 7);
