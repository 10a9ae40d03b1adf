CREATE TABLE designer (id INTEGER PRIMARY KEY, name TEXT, country TEXT);
INSERT INTO designer VALUES
  (1, 'Wren', 'MX'),
  (2, 'Coral', 'JP'),
  (3, 'Maple', 'MX'),
  (4, 'Dune', 'MX'),
  (5, 'Ember', 'IT'),
  (6, 'Marsh', 'JP'),
  (7, 'Pine', 'JP');

CREATE TABLE ring (
  id INTEGER PRIMARY KEY, label TEXT, shape TEXT, size TEXT, carats INTEGER, price INTEGER,
  designer_id INTEGER REFERENCES designer (id)
);
INSERT INTO ring VALUES
  (1, 'Robin', 'HEART', 'medium', 21, 74, 1),
  (2, 'Olive', 'HEART', 'large', 67, 87, 6),
  (3, 'Ridge', 'OVAL', 'medium', 17, 82, 7),
  (4, 'Pearl', 'HEART', 'large', 94, 29, 4),
  (5, 'Reed', 'HEART', 'small', 78, 49, 3),
  (6, 'Moss', 'OVAL', 'medium', 43, 62, 6),
  (7, 'Lark', 'OVAL', 'small', 26, 36, 3),
  (8, 'Maple', 'OVAL', 'large', 79, 56, 6),
  (9, 'Birch', 'SQUARE', 'medium', 72, 55, 2),
  (10, 'Ember', 'SQUARE', 'medium', 50, 95, 1),
  (11, 'Clover', 'OVAL', 'large', 83, 53, 3),
  (12, 'Hazel', 'HEART', 'small', 77, 34, 1),
  (13, 'Grove', 'HEART', 'medium', 90, 97, 2),
  (14, 'Slate', 'HEART', 'small', 73, 91, 5),
  (15, 'Iris', 'SQUARE', 'small', 10, 67, 4),
  (16, 'Willow', 'OVAL', 'small', 33, 85, 7),
  (17, 'Quartz', 'HEART', 'small', 84, 79, 5),
  (18, 'Pine', 'SQUARE', 'large', 49, 88, 3),
  (19, 'Aspen', 'HEART', 'large', 46, 71, 7),
  (20, 'Sparrow', 'SQUARE', 'medium', 53, 54, 2),
  (21, 'Rowan', 'OVAL', 'medium', 14, 48, 2),
  (22, 'Juniper', 'SQUARE', 'large', 52, 60, 1);
