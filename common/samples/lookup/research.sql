CREATE TABLE lab (id INTEGER PRIMARY KEY, name TEXT, city TEXT);
INSERT INTO lab VALUES
  (1, 'Rowan', 'SYDNEY'),
  (2, 'Opal', 'DUBLIN'),
  (3, 'Cedar', 'MADRID'),
  (4, 'Vale', 'DUBLIN'),
  (5, 'Sparrow', 'SYDNEY'),
  (6, 'Aspen', 'DUBLIN'),
  (7, 'Moss', 'MADRID');

CREATE TABLE project (
  id INTEGER PRIMARY KEY, title TEXT, stage TEXT, priority TEXT, budget INTEGER, months INTEGER,
  lab_id INTEGER REFERENCES lab (id)
);
INSERT INTO project VALUES
  (1, 'Thorn', 'PLANNED', 'low', 46, 29, 6),
  (2, 'Slate', 'STARTED', 'normal', 51, 88, 2),
  (3, 'Rowan', 'IN_REVIEW', 'urgent', 11, 58, 1),
  (4, 'Reed', 'PLANNED', 'low', 85, 57, 5),
  (5, 'Maple', 'PLANNED', 'low', 94, 65, 2),
  (6, 'Vale', 'PLANNED', 'low', 86, 96, 6),
  (7, 'Ember', 'PLANNED', 'urgent', 54, 97, 7),
  (8, 'Marsh', 'STARTED', 'urgent', 84, 36, 5),
  (9, 'Cedar', 'IN_REVIEW', 'urgent', 20, 82, 4),
  (10, 'Juniper', 'STARTED', 'urgent', 66, 66, 1),
  (11, 'Robin', 'PLANNED', 'normal', 19, 79, 3),
  (12, 'Fern', 'STARTED', 'urgent', 17, 30, 6),
  (13, 'Amber', 'IN_REVIEW', 'urgent', 16, 74, 2),
  (14, 'Quartz', 'IN_REVIEW', 'low', 43, 70, 2),
  (15, 'Birch', 'IN_REVIEW', 'urgent', 59, 67, 1),
  (16, 'Clover', 'PLANNED', 'low', 26, 76, 7),
  (17, 'Grove', 'IN_REVIEW', 'urgent', 74, 93, 2),
  (18, 'Flint', 'IN_REVIEW', 'normal', 69, 13, 2),
  (19, 'Sparrow', 'PLANNED', 'normal', 45, 44, 7),
  (20, 'Lark', 'STARTED', 'normal', 39, 50, 6),
  (21, 'Olive', 'STARTED', 'normal', 88, 31, 1),
  (22, 'Harbor', 'IN_REVIEW', 'low', 90, 63, 5);
