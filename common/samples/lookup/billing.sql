CREATE TABLE client (id INTEGER PRIMARY KEY, name TEXT, state TEXT);
INSERT INTO client VALUES
  (1, 'Cedar', 'Arizona'),
  (2, 'Ridge', 'Arizona'),
  (3, 'Robin', 'Ohio'),
  (4, 'Fern', 'Arizona'),
  (5, 'Coral', 'Ohio'),
  (6, 'Iris', 'California'),
  (7, 'Ember', 'Ohio');

CREATE TABLE invoice (
  id INTEGER PRIMARY KEY, code TEXT, currency TEXT, status TEXT, amount INTEGER, tax INTEGER,
  client_id INTEGER REFERENCES client (id)
);
INSERT INTO invoice VALUES
  (1, 'I-646', 'FRANC', '2_packed', 95, 46, 4),
  (2, 'I-838', 'FRANC', '3_shipped', 83, 68, 2),
  (3, 'I-626', 'DOLLAR', '3_shipped', 22, 89, 6),
  (4, 'I-761', 'YEN', '2_packed', 40, 15, 3),
  (5, 'I-269', 'FRANC', '2_packed', 27, 24, 5),
  (6, 'I-354', 'FRANC', '1_pending', 45, 26, 7),
  (7, 'I-836', 'DOLLAR', '2_packed', 23, 43, 7),
  (8, 'I-542', 'FRANC', '3_shipped', 85, 41, 3),
  (9, 'I-551', 'YEN', '2_packed', 60, 59, 4),
  (10, 'I-707', 'FRANC', '1_pending', 25, 85, 5),
  (11, 'I-814', 'DOLLAR', '1_pending', 75, 13, 1),
  (12, 'I-376', 'FRANC', '2_packed', 80, 58, 5),
  (13, 'I-342', 'FRANC', '2_packed', 41, 60, 6),
  (14, 'I-845', 'YEN', '1_pending', 28, 19, 6),
  (15, 'I-285', 'DOLLAR', '3_shipped', 49, 57, 1),
  (16, 'I-467', 'YEN', '1_pending', 46, 84, 4),
  (17, 'I-513', 'YEN', '3_shipped', 42, 54, 1),
  (18, 'I-947', 'DOLLAR', '3_shipped', 34, 33, 4),
  (19, 'I-440', 'DOLLAR', '1_pending', 91, 38, 1),
  (20, 'I-334', 'DOLLAR', '3_shipped', 96, 49, 7),
  (21, 'I-858', 'YEN', '2_packed', 73, 35, 5),
  (22, 'I-338', 'DOLLAR', '2_packed', 92, 30, 3);
