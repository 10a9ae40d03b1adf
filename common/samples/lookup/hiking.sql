CREATE TABLE park (id INTEGER PRIMARY KEY, name TEXT, region TEXT);
INSERT INTO park VALUES
  (1, 'Slate', 'E'),
  (2, 'Reed', 'S'),
  (3, 'Coral', 'W'),
  (4, 'Amber', 'E'),
  (5, 'Maple', 'W'),
  (6, 'Vale', 'S'),
  (7, 'Birch', 'E');

CREATE TABLE trail (
  id INTEGER PRIMARY KEY, label TEXT, terrain TEXT, level TEXT, length INTEGER, height INTEGER,
  park_id INTEGER REFERENCES park (id)
);
INSERT INTO trail VALUES
  (1, 'Grove', 'mountain', 'EXPERT', 28, 46, 1),
  (2, 'Dune', 'valley', 'BEGINNER', 26, 37, 5),
  (3, 'Harbor', 'valley', 'EXPERT', 66, 71, 4),
  (4, 'Ridge', 'desert', 'EXPERT', 40, 67, 2),
  (5, 'Sparrow', 'mountain', 'EXPERT', 54, 45, 6),
  (6, 'Fern', 'valley', 'EXPERT', 45, 27, 6),
  (7, 'Aspen', 'valley', 'ADVANCED', 92, 38, 2),
  (8, 'Rowan', 'mountain', 'EXPERT', 61, 73, 7),
  (9, 'Coral', 'desert', 'ADVANCED', 89, 75, 4),
  (10, 'Marsh', 'valley', 'EXPERT', 84, 60, 3),
  (11, 'Robin', 'valley', 'EXPERT', 69, 84, 5),
  (12, 'Jade', 'desert', 'ADVANCED', 47, 69, 1),
  (13, 'Birch', 'mountain', 'EXPERT', 87, 98, 1),
  (14, 'Onyx', 'desert', 'BEGINNER', 19, 90, 2),
  (15, 'Lark', 'valley', 'BEGINNER', 98, 35, 6),
  (16, 'Willow', 'desert', 'BEGINNER', 16, 44, 2),
  (17, 'Juniper', 'mountain', 'BEGINNER', 50, 66, 3),
  (18, 'Linden', 'mountain', 'ADVANCED', 65, 57, 4),
  (19, 'Pearl', 'desert', 'ADVANCED', 74, 51, 5),
  (20, 'Clover', 'mountain', 'BEGINNER', 93, 79, 4),
  (21, 'Olive', 'desert', 'ADVANCED', 27, 65, 7),
  (22, 'Brook', 'mountain', 'BEGINNER', 78, 74, 3);
