CREATE TABLE depot (id INTEGER PRIMARY KEY, name TEXT, region TEXT);
INSERT INTO depot VALUES
  (1, 'Iris', 'east'),
  (2, 'Cedar', 'north'),
  (3, 'Aspen', 'central'),
  (4, 'Sparrow', 'north'),
  (5, 'Jade', 'east'),
  (6, 'Birch', 'east'),
  (7, 'Moss', 'east');

CREATE TABLE parcel (
  id INTEGER PRIMARY KEY, code TEXT, size TEXT, status TEXT, weight INTEGER, cost INTEGER,
  depot_id INTEGER REFERENCES depot (id)
);
INSERT INTO parcel VALUES
  (1, 'P-227', 'M', '3_shipped', 33, 85, 6),
  (2, 'P-674', 'S', '2_packed', 32, 90, 2),
  (3, 'P-286', 'M', '2_packed', 47, 16, 2),
  (4, 'P-978', 'S', '3_shipped', 81, 15, 1),
  (5, 'P-294', 'L', '3_shipped', 61, 17, 2),
  (6, 'P-995', 'S', '2_packed', 18, 57, 4),
  (7, 'P-949', 'S', '2_packed', 54, 91, 7),
  (8, 'P-908', 'S', '3_shipped', 17, 55, 3),
  (9, 'P-904', 'L', '1_pending', 13, 51, 5),
  (10, 'P-714', 'S', '2_packed', 23, 54, 3),
  (11, 'P-103', 'M', '3_shipped', 22, 83, 5),
  (12, 'P-311', 'L', '1_pending', 85, 26, 5),
  (13, 'P-460', 'M', '2_packed', 96, 95, 7),
  (14, 'P-695', 'L', '1_pending', 25, 35, 5),
  (15, 'P-916', 'M', '1_pending', 31, 45, 7),
  (16, 'P-883', 'M', '1_pending', 91, 20, 1),
  (17, 'P-173', 'S', '3_shipped', 86, 76, 4),
  (18, 'P-772', 'L', '1_pending', 62, 64, 2),
  (19, 'P-170', 'L', '3_shipped', 80, 74, 3),
  (20, 'P-407', 'L', '2_packed', 58, 65, 7),
  (21, 'P-525', 'M', '1_pending', 79, 82, 3),
  (22, 'P-243', 'S', '3_shipped', 94, 48, 4);
