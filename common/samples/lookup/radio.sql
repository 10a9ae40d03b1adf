CREATE TABLE host (id INTEGER PRIMARY KEY, name TEXT, country TEXT);
INSERT INTO host VALUES
  (1, 'Pearl', 'Canada'),
  (2, 'Onyx', 'Mexico'),
  (3, 'Wren', 'Canada'),
  (4, 'Aspen', 'Australia'),
  (5, 'Pine', 'Mexico'),
  (6, 'Quartz', 'Canada'),
  (7, 'Lark', 'Australia');

CREATE TABLE podcast (
  id INTEGER PRIMARY KEY, title TEXT, language TEXT, weekday TEXT, episodes INTEGER, listeners INTEGER,
  host_id INTEGER REFERENCES host (id)
);
INSERT INTO podcast VALUES
  (1, 'Fern', 'KO', 'MON', 26, 50, 1),
  (2, 'Olive', 'HI', 'TUE', 59, 72, 4),
  (3, 'Robin', 'HI', 'TUE', 32, 36, 5),
  (4, 'Dune', 'FR', 'MON', 18, 22, 4),
  (5, 'Opal', 'FR', 'MON', 52, 60, 2),
  (6, 'Moss', 'KO', 'TUE', 81, 61, 7),
  (7, 'Harbor', 'FR', 'TUE', 44, 46, 3),
  (8, 'Vale', 'HI', 'SAT', 31, 37, 5),
  (9, 'Willow', 'HI', 'SAT', 98, 10, 5),
  (10, 'Pine', 'HI', 'MON', 84, 65, 2),
  (11, 'Heath', 'KO', 'MON', 10, 63, 5),
  (12, 'Lark', 'KO', 'SAT', 50, 27, 2),
  (13, 'Iris', 'HI', 'SAT', 11, 51, 4),
  (14, 'Marsh', 'FR', 'TUE', 45, 41, 3),
  (15, 'Coral', 'KO', 'MON', 21, 47, 2),
  (16, 'Maple', 'FR', 'TUE', 90, 70, 3),
  (17, 'Slate', 'HI', 'SAT', 16, 54, 3),
  (18, 'Pearl', 'HI', 'TUE', 69, 78, 5),
  (19, 'Linden', 'FR', 'TUE', 15, 75, 1),
  (20, 'Wren', 'KO', 'SAT', 22, 88, 6),
  (21, 'Reed', 'HI', 'TUE', 71, 16, 1),
  (22, 'Onyx', 'KO', 'MON', 95, 84, 2);
