CREATE TABLE driver (id INTEGER PRIMARY KEY, name TEXT, shift TEXT);
INSERT INTO driver VALUES
  (1, 'Reed', 'NIGHT'),
  (2, 'Jade', 'MORNING'),
  (3, 'Thorn', 'NIGHT'),
  (4, 'Iris', 'EVENING'),
  (5, 'Birch', 'EVENING'),
  (6, 'Aspen', 'EVENING'),
  (7, 'Sparrow', 'EVENING');

CREATE TABLE truck (
  id INTEGER PRIMARY KEY, model TEXT, fuel TEXT, status TEXT, capacity INTEGER, mileage INTEGER,
  driver_id INTEGER REFERENCES driver (id)
);
INSERT INTO truck VALUES
  (1, 'Grove', 'PETROL', 'pending', 16, 34, 2),
  (2, 'Jade', 'PETROL', 'shipped', 19, 51, 7),
  (3, 'Birch', 'HYBRID', 'pending', 13, 38, 5),
  (4, 'Lark', 'PETROL', 'pending', 97, 16, 5),
  (5, 'Aspen', 'ELECTRIC', 'packed', 35, 68, 6),
  (6, 'Heath', 'PETROL', 'packed', 75, 54, 5),
  (7, 'Thorn', 'ELECTRIC', 'shipped', 68, 96, 5),
  (8, 'Willow', 'PETROL', 'packed', 63, 35, 6),
  (9, 'Flint', 'ELECTRIC', 'shipped', 28, 21, 7),
  (10, 'Dune', 'HYBRID', 'pending', 31, 52, 5),
  (11, 'Fern', 'ELECTRIC', 'packed', 53, 49, 1),
  (12, 'Hazel', 'PETROL', 'shipped', 95, 39, 7),
  (13, 'Quartz', 'ELECTRIC', 'shipped', 67, 94, 6),
  (14, 'Vale', 'PETROL', 'packed', 39, 29, 3),
  (15, 'Clover', 'HYBRID', 'pending', 70, 57, 1),
  (16, 'Reed', 'ELECTRIC', 'shipped', 98, 93, 3),
  (17, 'Sage', 'HYBRID', 'shipped', 43, 65, 3),
  (18, 'Cedar', 'HYBRID', 'packed', 41, 53, 3),
  (19, 'Opal', 'ELECTRIC', 'pending', 86, 46, 4),
  (20, 'Moss', 'HYBRID', 'pending', 56, 13, 5),
  (21, 'Iris', 'ELECTRIC', 'shipped', 18, 40, 7),
  (22, 'Ridge', 'PETROL', 'packed', 22, 77, 2);
