CREATE TABLE farmer (id INTEGER PRIMARY KEY, name TEXT, state TEXT);
INSERT INTO farmer VALUES
  (1, 'Slate', 'IL'),
  (2, 'Birch', 'OH'),
  (3, 'Lark', 'OH'),
  (4, 'Grove', 'IL'),
  (5, 'Juniper', 'TX'),
  (6, 'Pearl', 'TX'),
  (7, 'Pine', 'IL');

CREATE TABLE crop (
  id INTEGER PRIMARY KEY, label TEXT, season TEXT, terrain TEXT, acres INTEGER, yield INTEGER,
  farmer_id INTEGER REFERENCES farmer (id)
);
INSERT INTO crop VALUES
  (1, 'Wren', 'AUTUMN', 'valley', 77, 92, 4),
  (2, 'Onyx', 'WINTER', 'coast', 92, 26, 7),
  (3, 'Birch', 'AUTUMN', 'forest', 37, 15, 3),
  (4, 'Rowan', 'AUTUMN', 'coast', 72, 37, 1),
  (5, 'Pine', 'SUMMER', 'forest', 21, 47, 7),
  (6, 'Lark', 'AUTUMN', 'forest', 97, 87, 5),
  (7, 'Olive', 'SUMMER', 'forest', 89, 69, 1),
  (8, 'Robin', 'SUMMER', 'valley', 54, 10, 2),
  (9, 'Cedar', 'SUMMER', 'coast', 81, 12, 6),
  (10, 'Grove', 'AUTUMN', 'forest', 74, 27, 7),
  (11, 'Marsh', 'AUTUMN', 'coast', 25, 90, 3),
  (12, 'Fern', 'SUMMER', 'coast', 75, 91, 3),
  (13, 'Brook', 'WINTER', 'valley', 55, 45, 2),
  (14, 'Amber', 'WINTER', 'valley', 44, 73, 6),
  (15, 'Juniper', 'AUTUMN', 'valley', 86, 61, 7),
  (16, 'Thorn', 'SUMMER', 'coast', 47, 71, 1),
  (17, 'Jade', 'WINTER', 'coast', 61, 18, 5),
  (18, 'Sage', 'WINTER', 'valley', 32, 81, 7),
  (19, 'Ember', 'AUTUMN', 'forest', 45, 29, 6),
  (20, 'Pearl', 'WINTER', 'valley', 68, 59, 6),
  (21, 'Vale', 'WINTER', 'forest', 80, 56, 1),
  (22, 'Moss', 'WINTER', 'coast', 53, 80, 4);
