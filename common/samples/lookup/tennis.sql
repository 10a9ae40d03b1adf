CREATE TABLE club (id INTEGER PRIMARY KEY, name TEXT, city TEXT);
INSERT INTO club VALUES
  (1, 'Cedar', 'Dublin'),
  (2, 'Sparrow', 'Chicago'),
  (3, 'Vale', 'Dublin'),
  (4, 'Lark', 'Dublin'),
  (5, 'Coral', 'Tokyo'),
  (6, 'Pearl', 'Tokyo'),
  (7, 'Thorn', 'Dublin');

CREATE TABLE court (
  id INTEGER PRIMARY KEY, label TEXT, surface TEXT, region TEXT, seats INTEGER, fee INTEGER,
  club_id INTEGER REFERENCES club (id)
);
INSERT INTO court VALUES
  (1, 'Brook', 'SAND', 'S', 42, 62, 1),
  (2, 'Linden', 'SAND', 'C', 94, 66, 5),
  (3, 'Iris', 'CONCRETE', 'S', 93, 19, 1),
  (4, 'Wren', 'GRASS', 'N', 71, 86, 3),
  (5, 'Rowan', 'CONCRETE', 'C', 98, 43, 4),
  (6, 'Clover', 'CONCRETE', 'N', 16, 59, 5),
  (7, 'Pine', 'CONCRETE', 'S', 92, 50, 4),
  (8, 'Cedar', 'SAND', 'N', 33, 72, 6),
  (9, 'Thorn', 'GRASS', 'N', 24, 11, 6),
  (10, 'Flint', 'SAND', 'C', 85, 92, 3),
  (11, 'Birch', 'CONCRETE', 'C', 57, 36, 7),
  (12, 'Olive', 'SAND', 'C', 32, 90, 3),
  (13, 'Sparrow', 'CONCRETE', 'N', 61, 97, 3),
  (14, 'Vale', 'GRASS', 'C', 30, 18, 5),
  (15, 'Quartz', 'CONCRETE', 'S', 39, 56, 6),
  (16, 'Ember', 'CONCRETE', 'C', 84, 12, 6),
  (17, 'Willow', 'GRASS', 'S', 88, 15, 7),
  (18, 'Robin', 'GRASS', 'S', 31, 57, 1),
  (19, 'Maple', 'GRASS', 'S', 65, 39, 3),
  (20, 'Reed', 'SAND', 'N', 41, 80, 6),
  (21, 'Pearl', 'CONCRETE', 'N', 27, 25, 2),
  (22, 'Fern', 'SAND', 'S', 11, 16, 5);
