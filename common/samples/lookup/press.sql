CREATE TABLE author (id INTEGER PRIMARY KEY, name TEXT, state TEXT);
INSERT INTO author VALUES
  (1, 'Rowan', 'UT'),
  (2, 'Aspen', 'TX'),
  (3, 'Thorn', 'WA'),
  (4, 'Harbor', 'UT'),
  (5, 'Iris', 'UT'),
  (6, 'Wren', 'WA'),
  (7, 'Amber', 'UT');

CREATE TABLE article (
  id INTEGER PRIMARY KEY, title TEXT, priority TEXT, weekday TEXT, words INTEGER, views INTEGER,
  author_id INTEGER REFERENCES author (id)
);
INSERT INTO article VALUES
  (1, 'Dune', '1_low', 'Tuesday', 61, 31, 6),
  (2, 'Marsh', '3_urgent', 'Saturday', 42, 91, 5),
  (3, 'Juniper', '3_urgent', 'Friday', 27, 41, 3),
  (4, 'Slate', '3_urgent', 'Tuesday', 78, 60, 4),
  (5, 'Heath', '3_urgent', 'Tuesday', 28, 79, 1),
  (6, 'Vale', '1_low', 'Tuesday', 12, 28, 2),
  (7, 'Linden', '2_normal', 'Saturday', 43, 59, 2),
  (8, 'Rowan', '2_normal', 'Saturday', 56, 49, 6),
  (9, 'Pearl', '3_urgent', 'Saturday', 21, 89, 3),
  (10, 'Sage', '2_normal', 'Friday', 31, 77, 4),
  (11, 'Clover', '1_low', 'Saturday', 58, 35, 5),
  (12, 'Ember', '1_low', 'Friday', 96, 29, 7),
  (13, 'Cedar', '1_low', 'Tuesday', 36, 38, 6),
  (14, 'Reed', '3_urgent', 'Friday', 98, 86, 6),
  (15, 'Onyx', '1_low', 'Saturday', 87, 83, 1),
  (16, 'Harbor', '2_normal', 'Friday', 13, 62, 1),
  (17, 'Coral', '2_normal', 'Saturday', 44, 26, 2),
  (18, 'Brook', '1_low', 'Tuesday', 29, 36, 7),
  (19, 'Wren', '3_urgent', 'Tuesday', 79, 55, 5),
  (20, 'Maple', '2_normal', 'Friday', 14, 33, 5),
  (21, 'Moss', '1_low', 'Friday', 39, 34, 5),
  (22, 'Grove', '2_normal', 'Friday', 34, 18, 2);
