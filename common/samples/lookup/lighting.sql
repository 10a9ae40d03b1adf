CREATE TABLE brand (id INTEGER PRIMARY KEY, name TEXT, continent TEXT);
INSERT INTO brand VALUES
  (1, 'Heath', 'AFRICA'),
  (2, 'Moss', 'AFRICA'),
  (3, 'Pine', 'EUROPE'),
  (4, 'Ember', 'EUROPE'),
  (5, 'Maple', 'AFRICA'),
  (6, 'Fern', 'EUROPE'),
  (7, 'Sage', 'NORTH_AMERICA');

CREATE TABLE lamp (
  id INTEGER PRIMARY KEY, model TEXT, material TEXT, color TEXT, watts INTEGER, price INTEGER,
  brand_id INTEGER REFERENCES brand (id)
);
INSERT INTO lamp VALUES
  (1, 'Iris', 'COTTON', 'blue', 49, 24, 3),
  (2, 'Willow', 'COTTON', 'white', 55, 69, 2),
  (3, 'Aspen', 'COTTON', 'yellow', 13, 85, 3),
  (4, 'Quartz', 'PLASTIC', 'blue', 16, 71, 6),
  (5, 'Wren', 'PLASTIC', 'white', 87, 10, 1),
  (6, 'Vale', 'COTTON', 'blue', 67, 63, 7),
  (7, 'Thorn', 'PLASTIC', 'white', 25, 36, 5),
  (8, 'Opal', 'PLASTIC', 'yellow', 48, 59, 1),
  (9, 'Amber', 'GLASS', 'blue', 93, 82, 6),
  (10, 'Sparrow', 'PLASTIC', 'yellow', 62, 12, 5),
  (11, 'Rowan', 'GLASS', 'blue', 92, 58, 7),
  (12, 'Marsh', 'COTTON', 'white', 18, 51, 2),
  (13, 'Robin', 'GLASS', 'blue', 37, 53, 7),
  (14, 'Cedar', 'PLASTIC', 'white', 58, 96, 7),
  (15, 'Onyx', 'COTTON', 'white', 97, 84, 5),
  (16, 'Pearl', 'GLASS', 'yellow', 36, 13, 4),
  (17, 'Flint', 'PLASTIC', 'yellow', 19, 72, 4),
  (18, 'Maple', 'GLASS', 'yellow', 56, 33, 3),
  (19, 'Harbor', 'GLASS', 'yellow', 53, 14, 4),
  (20, 'Lark', 'GLASS', 'white', 77, 95, 5),
  (21, 'Jade', 'PLASTIC', 'white', 29, 32, 2),
  (22, 'Ridge', 'COTTON', 'blue', 28, 28, 5);
