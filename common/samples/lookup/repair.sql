CREATE TABLE worker (id INTEGER PRIMARY KEY, name TEXT, shift TEXT);
INSERT INTO worker VALUES
  (1, 'Dune', 'AFTERNOON'),
  (2, 'Quartz', 'AFTERNOON'),
  (3, 'Sage', 'MORNING'),
  (4, 'Linden', 'AFTERNOON'),
  (5, 'Marsh', 'EVENING'),
  (6, 'Wren', 'MORNING'),
  (7, 'Onyx', 'EVENING');

CREATE TABLE job (
  id INTEGER PRIMARY KEY, code TEXT, priority TEXT, status TEXT, hours INTEGER, fee INTEGER,
  worker_id INTEGER REFERENCES worker (id)
);
INSERT INTO job VALUES
  (1, 'J-713', 'normal', '3_shipped', 12, 20, 2),
  (2, 'J-781', 'low', '2_packed', 68, 79, 4),
  (3, 'J-384', 'low', '3_shipped', 33, 28, 5),
  (4, 'J-427', 'urgent', '3_shipped', 58, 40, 6),
  (5, 'J-577', 'low', '2_packed', 90, 49, 2),
  (6, 'J-951', 'normal', '1_pending', 89, 73, 5),
  (7, 'J-433', 'low', '1_pending', 46, 86, 4),
  (8, 'J-279', 'low', '1_pending', 31, 53, 2),
  (9, 'J-866', 'normal', '1_pending', 88, 68, 4),
  (10, 'J-872', 'low', '3_shipped', 14, 93, 7),
  (11, 'J-967', 'urgent', '3_shipped', 71, 37, 1),
  (12, 'J-513', 'urgent', '2_packed', 81, 55, 2),
  (13, 'J-295', 'normal', '3_shipped', 79, 46, 4),
  (14, 'J-267', 'low', '1_pending', 47, 52, 2),
  (15, 'J-599', 'urgent', '2_packed', 10, 60, 7),
  (16, 'J-760', 'normal', '2_packed', 19, 16, 2),
  (17, 'J-171', 'urgent', '2_packed', 93, 98, 4),
  (18, 'J-311', 'normal', '1_pending', 64, 92, 7),
  (19, 'J-518', 'normal', '3_shipped', 24, 35, 3),
  (20, 'J-894', 'normal', '3_shipped', 75, 14, 5),
  (21, 'J-733', 'urgent', '3_shipped', 67, 59, 6),
  (22, 'J-773', 'urgent', '1_pending', 92, 17, 7);
