CREATE TABLE grove (
  grove_id INTEGER PRIMARY KEY,
  name TEXT,
  soil TEXT,
  acres INTEGER,
  planted INTEGER
);
INSERT INTO grove VALUES
  (1, 'Meadow', 'loam', 35, 1962),
  (2, 'Ivory', 'loam', 10, 2004),
  (3, 'Cedar', 'sand', 50, 2018),
  (4, 'Linden', 'sand', 25, 1985),
  (5, 'Aspen', 'loam', 8, 1996),
  (6, 'Storm', 'loam', 77, 1952),
  (7, 'Zephyr', 'clay', 74, 1950);

CREATE TABLE tree (
  tree_id INTEGER PRIMARY KEY,
  tag TEXT,
  fruit TEXT,
  health TEXT,
  height INTEGER,
  harvest INTEGER,
  grove_id INTEGER REFERENCES grove (grove_id)
);
INSERT INTO tree VALUES
  (1, 'Reed', 'apple', 'poor', 25, 10, 1),
  (2, 'Thunder', 'apple', 'good', 24, 169, 1),
  (3, 'Drift', 'apple', 'good', 21, 365, 2),
  (4, 'Ember', 'apple', 'poor', 7, 326, 1),
  (5, 'Saffron', 'plum', 'good', 26, 173, 2),
  (6, 'Cobalt', 'plum', 'good', 57, 241, 1),
  (7, 'Mercury', 'pear', 'good', 36, 104, 3),
  (8, 'Cricket', 'plum', 'good', 41, 386, 3),
  (9, 'Spruce', 'apple', 'good', 48, 17, 1),
  (10, 'Shadow', 'apple', 'poor', 5, 123, 5),
  (11, 'Glade', 'cherry', 'good', 42, 49, 4),
  (12, 'Delta', 'cherry', 'good', 39, 339, 1),
  (13, 'Summit', 'cherry', 'good', 51, 75, 5),
  (14, 'Basil', 'pear', 'good', 54, 251, 1),
  (15, 'Garnet', 'cherry', 'fair', 16, 337, 4),
  (16, 'Iris', 'plum', 'good', 29, 369, 1),
  (17, 'Indigo', 'cherry', 'good', 23, 177, 3),
  (18, 'Mist', 'pear', 'fair', 17, 261, 2);
