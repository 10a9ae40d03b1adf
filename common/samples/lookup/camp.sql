CREATE TABLE ranger (id INTEGER PRIMARY KEY, name TEXT, region TEXT);
INSERT INTO ranger VALUES
  (1, 'Pearl', 'C'),
  (2, 'Olive', 'W'),
  (3, 'Sparrow', 'E'),
  (4, 'Harbor', 'C'),
  (5, 'Jade', 'E'),
  (6, 'Brook', 'E'),
  (7, 'Vale', 'E');

CREATE TABLE cabin (
  id INTEGER PRIMARY KEY, label TEXT, season TEXT, terrain TEXT, beds INTEGER, rent INTEGER,
  ranger_id INTEGER REFERENCES ranger (id)
);
INSERT INTO cabin VALUES
  (1, 'Linden', 'SUMMER', 'forest', 95, 59, 5),
  (2, 'Heath', 'SUMMER', 'coast', 79, 77, 6),
  (3, 'Flint', 'SUMMER', 'coast', 35, 89, 5),
  (4, 'Pearl', 'AUTUMN', 'coast', 11, 93, 3),
  (5, 'Clover', 'SUMMER', 'valley', 76, 74, 6),
  (6, 'Olive', 'SUMMER', 'forest', 15, 37, 2),
  (7, 'Marsh', 'AUTUMN', 'forest', 51, 80, 2),
  (8, 'Lark', 'SUMMER', 'forest', 48, 87, 2),
  (9, 'Pine', 'SPRING', 'forest', 55, 24, 1),
  (10, 'Reed', 'AUTUMN', 'coast', 64, 55, 4),
  (11, 'Coral', 'SPRING', 'coast', 61, 81, 7),
  (12, 'Dune', 'SUMMER', 'valley', 72, 57, 3),
  (13, 'Maple', 'SPRING', 'valley', 13, 14, 2),
  (14, 'Willow', 'SPRING', 'coast', 93, 54, 1),
  (15, 'Iris', 'SPRING', 'forest', 89, 39, 2),
  (16, 'Birch', 'SPRING', 'valley', 88, 68, 3),
  (17, 'Jade', 'SPRING', 'forest', 23, 73, 4),
  (18, 'Quartz', 'AUTUMN', 'coast', 31, 46, 7),
  (19, 'Ember', 'AUTUMN', 'valley', 24, 82, 4),
  (20, 'Rowan', 'SPRING', 'valley', 69, 78, 1),
  (21, 'Juniper', 'SUMMER', 'coast', 22, 83, 7),
  (22, 'Opal', 'AUTUMN', 'forest', 75, 90, 7);
