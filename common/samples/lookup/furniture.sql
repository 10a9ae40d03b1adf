CREATE TABLE maker (id INTEGER PRIMARY KEY, name TEXT, country TEXT);
INSERT INTO maker VALUES
  (1, 'Moss', 'France'),
  (2, 'Onyx', 'Egypt'),
  (3, 'Pine', 'France'),
  (4, 'Juniper', 'France'),
  (5, 'Jade', 'France'),
  (6, 'Wren', 'Egypt'),
  (7, 'Rowan', 'Brazil');

CREATE TABLE chair (
  id INTEGER PRIMARY KEY, label TEXT, status TEXT, color TEXT, weight INTEGER, price INTEGER,
  maker_id INTEGER REFERENCES maker (id)
);
INSERT INTO chair VALUES
  (1, 'Ridge', '3_shipped', 'WHITE', 64, 63, 1),
  (2, 'Ember', '3_shipped', 'RED', 63, 79, 3),
  (3, 'Moss', '2_packed', 'WHITE', 85, 44, 4),
  (4, 'Olive', '1_pending', 'RED', 13, 73, 6),
  (5, 'Rowan', '2_packed', 'RED', 20, 29, 5),
  (6, 'Vale', '2_packed', 'WHITE', 32, 86, 6),
  (7, 'Robin', '2_packed', 'RED', 22, 37, 6),
  (8, 'Hazel', '1_pending', 'WHITE', 28, 45, 3),
  (9, 'Heath', '1_pending', 'RED', 66, 17, 4),
  (10, 'Marsh', '2_packed', 'PURPLE', 74, 50, 7),
  (11, 'Juniper', '1_pending', 'PURPLE', 35, 39, 6),
  (12, 'Coral', '3_shipped', 'WHITE', 49, 93, 2),
  (13, 'Opal', '3_shipped', 'WHITE', 46, 67, 7),
  (14, 'Iris', '2_packed', 'RED', 39, 66, 7),
  (15, 'Amber', '3_shipped', 'PURPLE', 36, 85, 1),
  (16, 'Brook', '3_shipped', 'WHITE', 17, 87, 3),
  (17, 'Lark', '1_pending', 'RED', 27, 38, 5),
  (18, 'Sage', '1_pending', 'PURPLE', 50, 68, 7),
  (19, 'Aspen', '1_pending', 'PURPLE', 19, 47, 7),
  (20, 'Clover', '3_shipped', 'PURPLE', 57, 82, 5),
  (21, 'Thorn', '1_pending', 'WHITE', 75, 71, 1),
  (22, 'Dune', '2_packed', 'PURPLE', 51, 64, 2);
