CREATE TABLE collector (id INTEGER PRIMARY KEY, name TEXT, continent TEXT);
INSERT INTO collector VALUES
  (1, 'Robin', 'EUROPE'),
  (2, 'Marsh', 'AFRICA'),
  (3, 'Hazel', 'AFRICA'),
  (4, 'Iris', 'EUROPE'),
  (5, 'Flint', 'EUROPE'),
  (6, 'Fern', 'NORTH_AMERICA'),
  (7, 'Heath', 'AFRICA');

CREATE TABLE coin (
  id INTEGER PRIMARY KEY, label TEXT, metal TEXT, condition TEXT, weight INTEGER, value INTEGER,
  collector_id INTEGER REFERENCES collector (id)
);
INSERT INTO coin VALUES
  (1, 'Sage', 'NICKEL', 'new', 62, 80, 5),
  (2, 'Onyx', 'IRON', 'repaired', 23, 18, 1),
  (3, 'Fern', 'BRASS', 'new', 12, 24, 3),
  (4, 'Pearl', 'NICKEL', 'repaired', 45, 36, 6),
  (5, 'Rowan', 'IRON', 'new', 34, 11, 2),
  (6, 'Flint', 'NICKEL', 'used', 15, 61, 3),
  (7, 'Heath', 'BRASS', 'repaired', 81, 77, 1),
  (8, 'Jade', 'IRON', 'repaired', 63, 86, 3),
  (9, 'Birch', 'IRON', 'repaired', 74, 60, 6),
  (10, 'Vale', 'BRASS', 'repaired', 79, 26, 7),
  (11, 'Quartz', 'IRON', 'repaired', 80, 33, 3),
  (12, 'Cedar', 'BRASS', 'used', 83, 82, 2),
  (13, 'Pine', 'IRON', 'used', 22, 35, 3),
  (14, 'Ridge', 'BRASS', 'new', 29, 49, 6),
  (15, 'Grove', 'IRON', 'used', 32, 31, 4),
  (16, 'Opal', 'IRON', 'used', 39, 92, 7),
  (17, 'Amber', 'NICKEL', 'new', 60, 94, 3),
  (18, 'Brook', 'NICKEL', 'repaired', 70, 97, 7),
  (19, 'Coral', 'IRON', 'repaired', 26, 98, 3),
  (20, 'Reed', 'NICKEL', 'new', 10, 71, 5),
  (21, 'Marsh', 'NICKEL', 'used', 53, 13, 6),
  (22, 'Willow', 'BRASS', 'new', 28, 29, 3);
