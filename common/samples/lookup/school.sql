CREATE TABLE teacher (id INTEGER PRIMARY KEY, name TEXT, city TEXT);
INSERT INTO teacher VALUES
  (1, 'Sparrow', 'Tokyo'),
  (2, 'Reed', 'Dublin'),
  (3, 'Fern', 'Dublin'),
  (4, 'Dune', 'London'),
  (5, 'Slate', 'London'),
  (6, 'Pearl', 'Tokyo'),
  (7, 'Marsh', 'London');

CREATE TABLE course (
  id INTEGER PRIMARY KEY, title TEXT, subject TEXT, level TEXT, credits INTEGER, fee INTEGER,
  teacher_id INTEGER REFERENCES teacher (id)
);
INSERT INTO course VALUES
  (1, 'Rowan', 'MUSIC', 'ADVANCED', 23, 11, 6),
  (2, 'Grove', 'PHYSICS', 'ADVANCED', 38, 94, 2),
  (3, 'Vale', 'PHYSICS', 'INTERMEDIATE', 19, 63, 2),
  (4, 'Slate', 'CHEMISTRY', 'BEGINNER', 84, 97, 3),
  (5, 'Willow', 'MUSIC', 'ADVANCED', 65, 70, 5),
  (6, 'Hazel', 'PHYSICS', 'BEGINNER', 15, 54, 1),
  (7, 'Reed', 'PHYSICS', 'ADVANCED', 48, 84, 5),
  (8, 'Harbor', 'CHEMISTRY', 'BEGINNER', 88, 44, 2),
  (9, 'Flint', 'CHEMISTRY', 'ADVANCED', 58, 98, 5),
  (10, 'Ridge', 'MUSIC', 'INTERMEDIATE', 76, 82, 7),
  (11, 'Juniper', 'CHEMISTRY', 'INTERMEDIATE', 32, 35, 6),
  (12, 'Birch', 'PHYSICS', 'ADVANCED', 86, 87, 6),
  (13, 'Maple', 'MUSIC', 'INTERMEDIATE', 28, 37, 4),
  (14, 'Sage', 'MUSIC', 'BEGINNER', 98, 20, 3),
  (15, 'Pearl', 'PHYSICS', 'INTERMEDIATE', 68, 28, 6),
  (16, 'Sparrow', 'MUSIC', 'ADVANCED', 61, 69, 7),
  (17, 'Clover', 'CHEMISTRY', 'BEGINNER', 43, 25, 5),
  (18, 'Wren', 'MUSIC', 'BEGINNER', 95, 91, 4),
  (19, 'Jade', 'MUSIC', 'BEGINNER', 55, 68, 2),
  (20, 'Brook', 'MUSIC', 'INTERMEDIATE', 17, 78, 4),
  (21, 'Ember', 'PHYSICS', 'ADVANCED', 49, 17, 5),
  (22, 'Olive', 'CHEMISTRY', 'INTERMEDIATE', 75, 19, 1);
