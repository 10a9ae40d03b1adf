CREATE TABLE coach (id INTEGER PRIMARY KEY, name TEXT, contract TEXT);
INSERT INTO coach VALUES
  (1, 'Linden', 'SEASONAL'),
  (2, 'Sage', 'FULL_TIME'),
  (3, 'Birch', 'FULL_TIME'),
  (4, 'Rowan', 'SEASONAL'),
  (5, 'Ridge', 'VOLUNTEER'),
  (6, 'Grove', 'FULL_TIME'),
  (7, 'Olive', 'SEASONAL');

CREATE TABLE lesson (
  id INTEGER PRIMARY KEY, title TEXT, level TEXT, month TEXT, duration INTEGER, cost INTEGER,
  coach_id INTEGER REFERENCES coach (id)
);
INSERT INTO lesson VALUES
  (1, 'Jade', 'INTERMEDIATE', 'December', 40, 36, 6),
  (2, 'Birch', 'ADVANCED', 'April', 74, 48, 6),
  (3, 'Cedar', 'ADVANCED', 'April', 22, 76, 1),
  (4, 'Dune', 'ADVANCED', 'December', 72, 66, 1),
  (5, 'Ridge', 'BEGINNER', 'April', 90, 46, 2),
  (6, 'Sparrow', 'BEGINNER', 'August', 56, 25, 3),
  (7, 'Robin', 'BEGINNER', 'August', 81, 17, 6),
  (8, 'Amber', 'BEGINNER', 'December', 49, 65, 6),
  (9, 'Maple', 'INTERMEDIATE', 'April', 32, 72, 4),
  (10, 'Onyx', 'INTERMEDIATE', 'August', 46, 86, 5),
  (11, 'Coral', 'INTERMEDIATE', 'December', 88, 89, 3),
  (12, 'Linden', 'ADVANCED', 'December', 75, 82, 1),
  (13, 'Pearl', 'INTERMEDIATE', 'August', 53, 88, 3),
  (14, 'Heath', 'BEGINNER', 'August', 76, 23, 6),
  (15, 'Brook', 'INTERMEDIATE', 'April', 95, 93, 1),
  (16, 'Slate', 'INTERMEDIATE', 'August', 26, 24, 4),
  (17, 'Flint', 'ADVANCED', 'December', 27, 80, 1),
  (18, 'Hazel', 'BEGINNER', 'April', 84, 51, 1),
  (19, 'Clover', 'BEGINNER', 'December', 12, 60, 5),
  (20, 'Willow', 'INTERMEDIATE', 'December', 97, 58, 6),
  (21, 'Wren', 'ADVANCED', 'August', 29, 55, 7),
  (22, 'Iris', 'ADVANCED', 'April', 82, 50, 2);
