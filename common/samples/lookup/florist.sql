CREATE TABLE grower (id INTEGER PRIMARY KEY, name TEXT, state TEXT);
INSERT INTO grower VALUES
  (1, 'Maple', 'FL'),
  (2, 'Coral', 'FL'),
  (3, 'Opal', 'GA'),
  (4, 'Willow', 'FL'),
  (5, 'Thorn', 'UT'),
  (6, 'Iris', 'UT'),
  (7, 'Linden', 'GA');

CREATE TABLE bouquet (
  id INTEGER PRIMARY KEY, label TEXT, color TEXT, season TEXT, stems INTEGER, price INTEGER,
  grower_id INTEGER REFERENCES grower (id)
);
INSERT INTO bouquet VALUES
  (1, 'Quartz', 'blue', 'AUTUMN', 92, 13, 2),
  (2, 'Pine', 'white', 'AUTUMN', 72, 47, 1),
  (3, 'Sage', 'blue', 'SUMMER', 38, 29, 7),
  (4, 'Birch', 'yellow', 'SUMMER', 67, 55, 4),
  (5, 'Maple', 'white', 'WINTER', 82, 69, 7),
  (6, 'Amber', 'yellow', 'SUMMER', 28, 32, 7),
  (7, 'Cedar', 'blue', 'SUMMER', 78, 65, 3),
  (8, 'Coral', 'white', 'AUTUMN', 64, 70, 7),
  (9, 'Thorn', 'white', 'WINTER', 53, 38, 4),
  (10, 'Olive', 'yellow', 'WINTER', 30, 98, 5),
  (11, 'Hazel', 'blue', 'SUMMER', 90, 79, 2),
  (12, 'Reed', 'yellow', 'SUMMER', 24, 75, 3),
  (13, 'Robin', 'white', 'WINTER', 17, 28, 7),
  (14, 'Sparrow', 'blue', 'WINTER', 42, 88, 6),
  (15, 'Vale', 'white', 'AUTUMN', 79, 51, 1),
  (16, 'Lark', 'yellow', 'WINTER', 73, 11, 3),
  (17, 'Clover', 'yellow', 'SUMMER', 22, 20, 6),
  (18, 'Heath', 'blue', 'SUMMER', 10, 74, 4),
  (19, 'Brook', 'blue', 'WINTER', 26, 42, 6),
  (20, 'Pearl', 'yellow', 'AUTUMN', 76, 49, 2),
  (21, 'Linden', 'yellow', 'AUTUMN', 65, 46, 3),
  (22, 'Slate', 'yellow', 'AUTUMN', 15, 92, 4);
