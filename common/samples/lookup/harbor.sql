CREATE TABLE owner (id INTEGER PRIMARY KEY, name TEXT, city TEXT);
INSERT INTO owner VALUES
  (1, 'Marsh', 'SYDNEY'),
  (2, 'Grove', 'SYDNEY'),
  (3, 'Heath', 'CHICAGO'),
  (4, 'Flint', 'CHICAGO'),
  (5, 'Slate', 'CHICAGO'),
  (6, 'Amber', 'TOKYO'),
  (7, 'Maple', 'TOKYO');

CREATE TABLE boat (
  id INTEGER PRIMARY KEY, label TEXT, fuel TEXT, size TEXT, length INTEGER, speed INTEGER,
  owner_id INTEGER REFERENCES owner (id)
);
INSERT INTO boat VALUES
  (1, 'Juniper', 'hybrid', 'L', 83, 79, 4),
  (2, 'Coral', 'diesel', 'S', 87, 21, 3),
  (3, 'Maple', 'petrol', 'M', 47, 38, 5),
  (4, 'Birch', 'diesel', 'S', 95, 70, 1),
  (5, 'Hazel', 'diesel', 'S', 94, 12, 6),
  (6, 'Slate', 'petrol', 'M', 97, 33, 4),
  (7, 'Aspen', 'hybrid', 'L', 69, 10, 1),
  (8, 'Vale', 'petrol', 'S', 75, 35, 6),
  (9, 'Fern', 'hybrid', 'M', 86, 41, 2),
  (10, 'Reed', 'hybrid', 'L', 85, 22, 6),
  (11, 'Flint', 'diesel', 'M', 80, 92, 6),
  (12, 'Harbor', 'hybrid', 'M', 67, 40, 4),
  (13, 'Quartz', 'petrol', 'M', 14, 95, 2),
  (14, 'Ridge', 'hybrid', 'S', 59, 75, 5),
  (15, 'Willow', 'petrol', 'M', 92, 58, 3),
  (16, 'Grove', 'diesel', 'L', 46, 45, 3),
  (17, 'Marsh', 'diesel', 'M', 72, 14, 1),
  (18, 'Brook', 'hybrid', 'S', 16, 56, 7),
  (19, 'Opal', 'diesel', 'S', 40, 28, 1),
  (20, 'Ember', 'petrol', 'L', 13, 46, 4),
  (21, 'Wren', 'petrol', 'L', 91, 67, 4),
  (22, 'Onyx', 'petrol', 'L', 21, 54, 5);
