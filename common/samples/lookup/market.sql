CREATE TABLE seller (id INTEGER PRIMARY KEY, name TEXT, state TEXT);
INSERT INTO seller VALUES
  (1, 'Onyx', 'NY'),
  (2, 'Fern', 'NY'),
  (3, 'Maple', 'TX'),
  (4, 'Ember', 'WA'),
  (5, 'Linden', 'WA'),
  (6, 'Juniper', 'WA'),
  (7, 'Wren', 'NY');

CREATE TABLE bike (
  id INTEGER PRIMARY KEY, model TEXT, condition TEXT, color TEXT, weight INTEGER, price INTEGER,
  seller_id INTEGER REFERENCES seller (id)
);
INSERT INTO bike VALUES
  (1, 'Maple', 'repaired', 'WHITE', 98, 20, 2),
  (2, 'Moss', 'new', 'BLUE', 39, 16, 7),
  (3, 'Coral', 'repaired', 'PURPLE', 44, 19, 1),
  (4, 'Pine', 'new', 'WHITE', 29, 62, 4),
  (5, 'Juniper', 'repaired', 'PURPLE', 33, 46, 3),
  (6, 'Pearl', 'repaired', 'WHITE', 95, 56, 4),
  (7, 'Aspen', 'new', 'PURPLE', 76, 95, 7),
  (8, 'Rowan', 'repaired', 'BLUE', 92, 13, 2),
  (9, 'Lark', 'new', 'BLUE', 93, 32, 7),
  (10, 'Olive', 'repaired', 'PURPLE', 12, 30, 6),
  (11, 'Ember', 'used', 'BLUE', 59, 96, 5),
  (12, 'Amber', 'used', 'PURPLE', 67, 38, 5),
  (13, 'Grove', 'new', 'WHITE', 63, 52, 5),
  (14, 'Reed', 'used', 'PURPLE', 77, 89, 1),
  (15, 'Harbor', 'new', 'BLUE', 42, 76, 1),
  (16, 'Heath', 'new', 'BLUE', 31, 41, 4),
  (17, 'Wren', 'used', 'WHITE', 28, 91, 5),
  (18, 'Hazel', 'used', 'PURPLE', 83, 79, 2),
  (19, 'Quartz', 'repaired', 'BLUE', 72, 72, 4),
  (20, 'Dune', 'used', 'BLUE', 41, 53, 6),
  (21, 'Brook', 'new', 'WHITE', 50, 70, 4),
  (22, 'Willow', 'used', 'WHITE', 94, 73, 6);
