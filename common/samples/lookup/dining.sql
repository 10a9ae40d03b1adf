CREATE TABLE chef (id INTEGER PRIMARY KEY, name TEXT, country TEXT);
INSERT INTO chef VALUES
  (1, 'Amber', 'KE'),
  (2, 'Onyx', 'KE'),
  (3, 'Robin', 'AU'),
  (4, 'Thorn', 'CA'),
  (5, 'Clover', 'CA'),
  (6, 'Cedar', 'CA'),
  (7, 'Brook', 'AU');

CREATE TABLE restaurant (
  id INTEGER PRIMARY KEY, label TEXT, cuisine TEXT, state TEXT, rating INTEGER, tables INTEGER,
  chef_id INTEGER REFERENCES chef (id)
);
INSERT INTO restaurant VALUES
  (1, 'Quartz', 'INDIAN', 'New York', 29, 74, 5),
  (2, 'Marsh', 'INDIAN', 'California', 36, 98, 2),
  (3, 'Reed', 'MEXICAN', 'New York', 44, 61, 4),
  (4, 'Birch', 'TURKISH', 'New York', 37, 19, 2),
  (5, 'Slate', 'INDIAN', 'California', 27, 68, 3),
  (6, 'Robin', 'TURKISH', 'Washington', 46, 17, 6),
  (7, 'Vale', 'MEXICAN', 'California', 41, 85, 3),
  (8, 'Wren', 'INDIAN', 'Washington', 96, 64, 2),
  (9, 'Moss', 'TURKISH', 'California', 10, 14, 3),
  (10, 'Linden', 'INDIAN', 'Washington', 11, 96, 4),
  (11, 'Pine', 'TURKISH', 'New York', 61, 75, 6),
  (12, 'Brook', 'TURKISH', 'New York', 97, 77, 1),
  (13, 'Thorn', 'MEXICAN', 'California', 35, 45, 3),
  (14, 'Ridge', 'MEXICAN', 'California', 69, 46, 7),
  (15, 'Flint', 'MEXICAN', 'Washington', 16, 13, 2),
  (16, 'Pearl', 'INDIAN', 'New York', 52, 89, 6),
  (17, 'Juniper', 'INDIAN', 'Washington', 38, 15, 1),
  (18, 'Cedar', 'INDIAN', 'Washington', 76, 42, 2),
  (19, 'Fern', 'MEXICAN', 'Washington', 71, 79, 3),
  (20, 'Grove', 'TURKISH', 'New York', 93, 26, 5),
  (21, 'Lark', 'INDIAN', 'California', 77, 49, 7),
  (22, 'Coral', 'TURKISH', 'California', 95, 44, 4);
