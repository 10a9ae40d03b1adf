CREATE TABLE sponsor (id INTEGER PRIMARY KEY, name TEXT, tier TEXT);
INSERT INTO sponsor VALUES
  (1, 'Reed', 'SILVER'),
  (2, 'Sage', 'GOLD'),
  (3, 'Slate', 'GOLD'),
  (4, 'Iris', 'PLATINUM'),
  (5, 'Cedar', 'PLATINUM'),
  (6, 'Flint', 'GOLD'),
  (7, 'Brook', 'PLATINUM');

CREATE TABLE race (
  id INTEGER PRIMARY KEY, title TEXT, weather TEXT, month TEXT, distance INTEGER, prize INTEGER,
  sponsor_id INTEGER REFERENCES sponsor (id)
);
INSERT INTO race VALUES
  (1, 'Juniper', 'RAINY', 'April', 58, 43, 7),
  (2, 'Amber', 'CLOUDY', 'August', 21, 63, 7),
  (3, 'Hazel', 'SUNNY', 'August', 80, 46, 2),
  (4, 'Ember', 'SUNNY', 'January', 14, 85, 3),
  (5, 'Ridge', 'SUNNY', 'January', 60, 32, 7),
  (6, 'Pine', 'CLOUDY', 'January', 55, 31, 5),
  (7, 'Clover', 'CLOUDY', 'April', 93, 42, 1),
  (8, 'Marsh', 'RAINY', 'January', 26, 44, 3),
  (9, 'Moss', 'RAINY', 'August', 68, 77, 3),
  (10, 'Coral', 'SUNNY', 'April', 29, 10, 3),
  (11, 'Opal', 'CLOUDY', 'January', 63, 49, 5),
  (12, 'Grove', 'CLOUDY', 'August', 45, 13, 2),
  (13, 'Jade', 'SUNNY', 'April', 15, 60, 3),
  (14, 'Maple', 'SUNNY', 'August', 18, 91, 2),
  (15, 'Slate', 'SUNNY', 'April', 11, 41, 6),
  (16, 'Harbor', 'SUNNY', 'January', 62, 54, 4),
  (17, 'Heath', 'RAINY', 'January', 34, 29, 7),
  (18, 'Cedar', 'CLOUDY', 'April', 85, 76, 5),
  (19, 'Brook', 'RAINY', 'January', 95, 20, 4),
  (20, 'Dune', 'CLOUDY', 'April', 16, 95, 2),
  (21, 'Thorn', 'RAINY', 'August', 33, 72, 6),
  (22, 'Robin', 'CLOUDY', 'April', 56, 65, 3);
