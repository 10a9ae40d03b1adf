CREATE TABLE guest (id INTEGER PRIMARY KEY, name TEXT, country TEXT);
INSERT INTO guest VALUES
  (1, 'Aspen', 'IT'),
  (2, 'Vale', 'BR'),
  (3, 'Pearl', 'BR'),
  (4, 'Thorn', 'AU'),
  (5, 'Lark', 'IT'),
  (6, 'Juniper', 'AU'),
  (7, 'Ridge', 'IT');

CREATE TABLE booking (
  id INTEGER PRIMARY KEY, code TEXT, status TEXT, payment TEXT, nights INTEGER, total INTEGER,
  guest_id INTEGER REFERENCES guest (id)
);
INSERT INTO booking VALUES
  (1, 'B-129', '3_shipped', 'credit card', 24, 24, 2),
  (2, 'B-185', '1_pending', 'cash', 72, 56, 7),
  (3, 'B-526', '3_shipped', 'bank transfer', 81, 95, 2),
  (4, 'B-245', '3_shipped', 'cash', 93, 86, 1),
  (5, 'B-722', '3_shipped', 'cash', 62, 42, 6),
  (6, 'B-998', '1_pending', 'cash', 16, 72, 4),
  (7, 'B-190', '1_pending', 'cash', 68, 15, 1),
  (8, 'B-352', '1_pending', 'credit card', 88, 38, 6),
  (9, 'B-684', '2_packed', 'credit card', 21, 76, 6),
  (10, 'B-162', '3_shipped', 'bank transfer', 52, 55, 5),
  (11, 'B-615', '2_packed', 'bank transfer', 53, 45, 3),
  (12, 'B-872', '1_pending', 'credit card', 89, 90, 2),
  (13, 'B-359', '1_pending', 'credit card', 42, 35, 1),
  (14, 'B-660', '3_shipped', 'bank transfer', 79, 40, 5),
  (15, 'B-272', '2_packed', 'bank transfer', 12, 87, 7),
  (16, 'B-808', '3_shipped', 'bank transfer', 15, 11, 5),
  (17, 'B-800', '1_pending', 'cash', 71, 80, 4),
  (18, 'B-662', '2_packed', 'cash', 26, 70, 5),
  (19, 'B-626', '2_packed', 'cash', 61, 81, 3),
  (20, 'B-419', '3_shipped', 'bank transfer', 92, 82, 5),
  (21, 'B-290', '1_pending', 'bank transfer', 13, 26, 7),
  (22, 'B-300', '2_packed', 'credit card', 80, 83, 2);
