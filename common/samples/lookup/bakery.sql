CREATE TABLE baker (id INTEGER PRIMARY KEY, name TEXT, city TEXT);
INSERT INTO baker VALUES
  (1, 'Wren', 'MADRID'),
  (2, 'Willow', 'CHICAGO'),
  (3, 'Jade', 'MADRID'),
  (4, 'Flint', 'CHICAGO'),
  (5, 'Cedar', 'PARIS'),
  (6, 'Clover', 'PARIS'),
  (7, 'Sage', 'PARIS');

CREATE TABLE cake (
  id INTEGER PRIMARY KEY, label TEXT, flavor TEXT, status TEXT, calories INTEGER, price INTEGER,
  baker_id INTEGER REFERENCES baker (id)
);
INSERT INTO cake VALUES
  (1, 'Juniper', 'vanilla', '3_shipped', 10, 52, 2),
  (2, 'Quartz', 'strawberry', '2_packed', 15, 12, 5),
  (3, 'Marsh', 'caramel', '1_pending', 34, 40, 2),
  (4, 'Wren', 'caramel', '2_packed', 58, 76, 2),
  (5, 'Willow', 'caramel', '2_packed', 50, 83, 1),
  (6, 'Slate', 'caramel', '3_shipped', 83, 41, 2),
  (7, 'Flint', 'strawberry', '1_pending', 40, 63, 6),
  (8, 'Dune', 'strawberry', '1_pending', 25, 29, 5),
  (9, 'Pearl', 'strawberry', '2_packed', 55, 94, 2),
  (10, 'Moss', 'caramel', '2_packed', 88, 19, 7),
  (11, 'Lark', 'vanilla', '1_pending', 93, 61, 3),
  (12, 'Olive', 'caramel', '2_packed', 14, 80, 2),
  (13, 'Sage', 'strawberry', '1_pending', 20, 77, 6),
  (14, 'Amber', 'vanilla', '2_packed', 53, 13, 7),
  (15, 'Thorn', 'vanilla', '3_shipped', 16, 79, 4),
  (16, 'Jade', 'caramel', '3_shipped', 97, 93, 6),
  (17, 'Robin', 'strawberry', '1_pending', 19, 85, 4),
  (18, 'Fern', 'vanilla', '3_shipped', 57, 10, 3),
  (19, 'Pine', 'strawberry', '2_packed', 69, 64, 3),
  (20, 'Reed', 'vanilla', '3_shipped', 33, 18, 1),
  (21, 'Harbor', 'vanilla', '2_packed', 71, 22, 5),
  (22, 'Iris', 'vanilla', '3_shipped', 51, 51, 4);
