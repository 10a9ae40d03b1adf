CREATE TABLE guide (id INTEGER PRIMARY KEY, name TEXT, city TEXT);
INSERT INTO guide VALUES
  (1, 'Marsh', 'SYDNEY'),
  (2, 'Reed', 'PARIS'),
  (3, 'Coral', 'MADRID'),
  (4, 'Clover', 'PARIS'),
  (5, 'Jade', 'SYDNEY'),
  (6, 'Willow', 'MADRID'),
  (7, 'Amber', 'SYDNEY');

CREATE TABLE tour (
  id INTEGER PRIMARY KEY, label TEXT, month TEXT, language TEXT, days INTEGER, price INTEGER,
  guide_id INTEGER REFERENCES guide (id)
);
INSERT INTO tour VALUES
  (1, 'Pearl', 'January', 'FR', 34, 37, 4),
  (2, 'Wren', 'October', 'AR', 69, 90, 1),
  (3, 'Iris', 'February', 'FR', 49, 74, 7),
  (4, 'Coral', 'February', 'FR', 64, 24, 7),
  (5, 'Amber', 'February', 'AR', 14, 26, 5),
  (6, 'Reed', 'October', 'AR', 52, 52, 5),
  (7, 'Sage', 'October', 'EN', 12, 44, 4),
  (8, 'Juniper', 'January', 'EN', 93, 43, 4),
  (9, 'Clover', 'January', 'EN', 67, 61, 2),
  (10, 'Heath', 'February', 'FR', 17, 18, 4),
  (11, 'Fern', 'October', 'FR', 80, 53, 7),
  (12, 'Robin', 'October', 'EN', 33, 60, 2),
  (13, 'Dune', 'January', 'AR', 68, 96, 4),
  (14, 'Linden', 'October', 'FR', 39, 42, 7),
  (15, 'Olive', 'October', 'AR', 75, 41, 5),
  (16, 'Onyx', 'January', 'EN', 18, 22, 3),
  (17, 'Slate', 'January', 'AR', 63, 70, 2),
  (18, 'Harbor', 'October', 'EN', 22, 29, 3),
  (19, 'Birch', 'February', 'AR', 41, 62, 7),
  (20, 'Opal', 'February', 'EN', 36, 92, 3),
  (21, 'Moss', 'February', 'EN', 43, 57, 6),
  (22, 'Hazel', 'October', 'AR', 30, 33, 1);
