CREATE TABLE venue (id INTEGER PRIMARY KEY, name TEXT, city TEXT);
INSERT INTO venue VALUES
  (1, 'Hazel', 'PARIS'),
  (2, 'Olive', 'SYDNEY'),
  (3, 'Brook', 'PARIS'),
  (4, 'Wren', 'SYDNEY'),
  (5, 'Pine', 'BERLIN'),
  (6, 'Sparrow', 'SYDNEY'),
  (7, 'Sage', 'PARIS');

CREATE TABLE concert (
  id INTEGER PRIMARY KEY, title TEXT, weekday TEXT, season TEXT, seats INTEGER, price INTEGER,
  venue_id INTEGER REFERENCES venue (id)
);
INSERT INTO concert VALUES
  (1, 'Jade', 'Monday', 'AUTUMN', 82, 39, 5),
  (2, 'Ember', 'Monday', 'AUTUMN', 30, 22, 2),
  (3, 'Clover', 'Monday', 'WINTER', 48, 23, 6),
  (4, 'Thorn', 'Friday', 'AUTUMN', 87, 80, 4),
  (5, 'Hazel', 'Monday', 'SUMMER', 20, 59, 5),
  (6, 'Slate', 'Tuesday', 'WINTER', 55, 73, 5),
  (7, 'Juniper', 'Tuesday', 'AUTUMN', 71, 65, 4),
  (8, 'Wren', 'Friday', 'WINTER', 58, 83, 6),
  (9, 'Moss', 'Tuesday', 'AUTUMN', 62, 38, 5),
  (10, 'Iris', 'Tuesday', 'WINTER', 10, 11, 2),
  (11, 'Opal', 'Tuesday', 'SUMMER', 73, 28, 5),
  (12, 'Maple', 'Friday', 'AUTUMN', 28, 20, 4),
  (13, 'Birch', 'Monday', 'WINTER', 68, 62, 3),
  (14, 'Ridge', 'Friday', 'WINTER', 86, 60, 7),
  (15, 'Onyx', 'Tuesday', 'SUMMER', 16, 66, 1),
  (16, 'Quartz', 'Friday', 'SUMMER', 26, 49, 3),
  (17, 'Reed', 'Monday', 'SUMMER', 41, 19, 6),
  (18, 'Grove', 'Friday', 'AUTUMN', 13, 96, 2),
  (19, 'Amber', 'Friday', 'AUTUMN', 22, 98, 3),
  (20, 'Olive', 'Tuesday', 'SUMMER', 45, 93, 3),
  (21, 'Rowan', 'Monday', 'WINTER', 57, 26, 6),
  (22, 'Vale', 'Monday', 'SUMMER', 93, 16, 6);
