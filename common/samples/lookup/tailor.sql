CREATE TABLE workshop (id INTEGER PRIMARY KEY, name TEXT, city TEXT);
INSERT INTO workshop VALUES
  (1, 'Birch', 'CHICAGO'),
  (2, 'Jade', 'PARIS'),
  (3, 'Grove', 'PARIS'),
  (4, 'Harbor', 'PARIS'),
  (5, 'Pine', 'CHICAGO'),
  (6, 'Reed', 'SYDNEY'),
  (7, 'Lark', 'CHICAGO');

CREATE TABLE coat (
  id INTEGER PRIMARY KEY, label TEXT, fabric TEXT, priority TEXT, length INTEGER, price INTEGER,
  workshop_id INTEGER REFERENCES workshop (id)
);
INSERT INTO coat VALUES
  (1, 'Robin', 'denim', '1_low', 79, 30, 6),
  (2, 'Opal', 'linen', '2_normal', 67, 19, 4),
  (3, 'Aspen', 'linen', '2_normal', 10, 85, 6),
  (4, 'Moss', 'denim', '1_low', 74, 16, 7),
  (5, 'Brook', 'wool', '3_urgent', 98, 92, 7),
  (6, 'Onyx', 'denim', '1_low', 15, 37, 3),
  (7, 'Fern', 'wool', '1_low', 31, 63, 7),
  (8, 'Thorn', 'linen', '3_urgent', 78, 47, 7),
  (9, 'Ridge', 'linen', '2_normal', 88, 53, 3),
  (10, 'Maple', 'denim', '3_urgent', 59, 39, 2),
  (11, 'Clover', 'wool', '1_low', 46, 41, 5),
  (12, 'Coral', 'wool', '3_urgent', 13, 26, 7),
  (13, 'Flint', 'linen', '2_normal', 65, 38, 6),
  (14, 'Dune', 'linen', '3_urgent', 22, 87, 2),
  (15, 'Reed', 'linen', '3_urgent', 63, 60, 7),
  (16, 'Pearl', 'denim', '2_normal', 32, 84, 6),
  (17, 'Jade', 'linen', '2_normal', 87, 31, 4),
  (18, 'Ember', 'denim', '1_low', 20, 95, 3),
  (19, 'Sparrow', 'wool', '3_urgent', 51, 74, 2),
  (20, 'Grove', 'linen', '3_urgent', 21, 75, 2),
  (21, 'Iris', 'wool', '3_urgent', 73, 80, 6),
  (22, 'Heath', 'denim', '2_normal', 35, 44, 1);
