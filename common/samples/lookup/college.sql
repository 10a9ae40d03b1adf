CREATE TABLE tutor (id INTEGER PRIMARY KEY, name TEXT, contract TEXT);
INSERT INTO tutor VALUES
  (1, 'Juniper', 'FULL_TIME'),
  (2, 'Slate', 'VOLUNTEER'),
  (3, 'Maple', 'VOLUNTEER'),
  (4, 'Quartz', 'FULL_TIME'),
  (5, 'Harbor', 'SEASONAL'),
  (6, 'Heath', 'FULL_TIME'),
  (7, 'Olive', 'FULL_TIME');

CREATE TABLE student (
  id INTEGER PRIMARY KEY, nickname TEXT, state TEXT, subject TEXT, age INTEGER, score INTEGER,
  tutor_id INTEGER REFERENCES tutor (id)
);
INSERT INTO student VALUES
  (1, 'Wren', 'TX', 'chemistry', 70, 17, 4),
  (2, 'Slate', 'TX', 'physics', 80, 42, 2),
  (3, 'Iris', 'AZ', 'physics', 43, 31, 1),
  (4, 'Olive', 'NY', 'history', 89, 59, 2),
  (5, 'Ember', 'AZ', 'physics', 47, 56, 7),
  (6, 'Rowan', 'AZ', 'history', 91, 68, 6),
  (7, 'Sage', 'NY', 'physics', 11, 39, 5),
  (8, 'Linden', 'NY', 'chemistry', 64, 36, 6),
  (9, 'Quartz', 'NY', 'chemistry', 51, 74, 2),
  (10, 'Brook', 'TX', 'physics', 66, 85, 1),
  (11, 'Thorn', 'AZ', 'chemistry', 25, 26, 4),
  (12, 'Fern', 'TX', 'physics', 15, 27, 6),
  (13, 'Pearl', 'TX', 'chemistry', 81, 35, 7),
  (14, 'Robin', 'TX', 'physics', 27, 98, 6),
  (15, 'Moss', 'TX', 'chemistry', 10, 43, 4),
  (16, 'Amber', 'TX', 'history', 86, 34, 2),
  (17, 'Harbor', 'NY', 'physics', 45, 37, 2),
  (18, 'Dune', 'AZ', 'physics', 97, 94, 6),
  (19, 'Pine', 'AZ', 'history', 52, 14, 4),
  (20, 'Lark', 'AZ', 'chemistry', 34, 38, 7),
  (21, 'Juniper', 'AZ', 'history', 18, 32, 4),
  (22, 'Marsh', 'NY', 'history', 63, 96, 3);
