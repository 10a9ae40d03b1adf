CREATE TABLE plant (id INTEGER PRIMARY KEY, name TEXT, country TEXT);
INSERT INTO plant VALUES
  (1, 'Willow', 'FR'),
  (2, 'Coral', 'AU'),
  (3, 'Aspen', 'NO'),
  (4, 'Sparrow', 'NO'),
  (5, 'Marsh', 'NO'),
  (6, 'Heath', 'AU'),
  (7, 'Jade', 'AU');

CREATE TABLE machine (
  id INTEGER PRIMARY KEY, model TEXT, condition TEXT, fuel TEXT, power INTEGER, age INTEGER,
  plant_id INTEGER REFERENCES plant (id)
);
INSERT INTO machine VALUES
  (1, 'Maple', 'USED', 'hybrid', 88, 45, 7),
  (2, 'Marsh', 'NEW', 'electric', 20, 10, 6),
  (3, 'Sparrow', 'USED', 'petrol', 92, 16, 4),
  (4, 'Fern', 'USED', 'hybrid', 26, 27, 7),
  (5, 'Robin', 'USED', 'petrol', 61, 20, 4),
  (6, 'Grove', 'USED', 'hybrid', 68, 32, 6),
  (7, 'Quartz', 'NEW', 'electric', 59, 91, 3),
  (8, 'Dune', 'NEW', 'electric', 78, 31, 3),
  (9, 'Lark', 'REPAIRED', 'electric', 75, 24, 3),
  (10, 'Brook', 'USED', 'petrol', 37, 76, 5),
  (11, 'Onyx', 'NEW', 'petrol', 69, 69, 4),
  (12, 'Opal', 'USED', 'petrol', 73, 67, 6),
  (13, 'Vale', 'REPAIRED', 'petrol', 70, 46, 3),
  (14, 'Reed', 'NEW', 'electric', 54, 95, 1),
  (15, 'Flint', 'NEW', 'hybrid', 90, 41, 2),
  (16, 'Ember', 'NEW', 'electric', 30, 63, 3),
  (17, 'Jade', 'REPAIRED', 'petrol', 14, 71, 2),
  (18, 'Birch', 'REPAIRED', 'electric', 22, 14, 5),
  (19, 'Pearl', 'REPAIRED', 'petrol', 25, 64, 2),
  (20, 'Juniper', 'NEW', 'hybrid', 38, 39, 5),
  (21, 'Cedar', 'REPAIRED', 'hybrid', 48, 78, 1),
  (22, 'Amber', 'REPAIRED', 'petrol', 89, 60, 1);
