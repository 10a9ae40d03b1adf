CREATE TABLE dealer (id INTEGER PRIMARY KEY, name TEXT, state TEXT);
INSERT INTO dealer VALUES
  (1, 'Cedar', 'Georgia'),
  (2, 'Ridge', 'Illinois'),
  (3, 'Clover', 'Georgia'),
  (4, 'Robin', 'Georgia'),
  (5, 'Maple', 'Arizona'),
  (6, 'Dune', 'Arizona'),
  (7, 'Juniper', 'Georgia');

CREATE TABLE car (
  id INTEGER PRIMARY KEY, model TEXT, color TEXT, fuel TEXT, mileage INTEGER, price INTEGER,
  dealer_id INTEGER REFERENCES dealer (id)
);
INSERT INTO car VALUES
  (1, 'Clover', 'YELLOW', 'HYBRID', 12, 81, 4),
  (2, 'Sparrow', 'PURPLE', 'HYBRID', 68, 18, 3),
  (3, 'Quartz', 'YELLOW', 'DIESEL', 19, 90, 3),
  (4, 'Maple', 'PURPLE', 'DIESEL', 42, 57, 6),
  (5, 'Harbor', 'PURPLE', 'DIESEL', 20, 12, 1),
  (6, 'Birch', 'PURPLE', 'DIESEL', 24, 35, 4),
  (7, 'Marsh', 'YELLOW', 'ELECTRIC', 73, 17, 4),
  (8, 'Pearl', 'ORANGE', 'HYBRID', 69, 26, 2),
  (9, 'Moss', 'PURPLE', 'HYBRID', 88, 75, 3),
  (10, 'Coral', 'PURPLE', 'ELECTRIC', 54, 66, 3),
  (11, 'Ember', 'ORANGE', 'HYBRID', 26, 79, 4),
  (12, 'Heath', 'ORANGE', 'DIESEL', 35, 87, 1),
  (13, 'Opal', 'YELLOW', 'DIESEL', 46, 89, 2),
  (14, 'Jade', 'YELLOW', 'ELECTRIC', 58, 61, 7),
  (15, 'Willow', 'YELLOW', 'ELECTRIC', 41, 94, 7),
  (16, 'Wren', 'ORANGE', 'DIESEL', 16, 72, 7),
  (17, 'Juniper', 'PURPLE', 'ELECTRIC', 61, 97, 5),
  (18, 'Lark', 'ORANGE', 'ELECTRIC', 47, 93, 6),
  (19, 'Pine', 'ORANGE', 'HYBRID', 76, 59, 2),
  (20, 'Flint', 'YELLOW', 'DIESEL', 48, 65, 6),
  (21, 'Olive', 'ORANGE', 'ELECTRIC', 57, 88, 4),
  (22, 'Reed', 'YELLOW', 'ELECTRIC', 39, 31, 7);
