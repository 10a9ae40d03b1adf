CREATE TABLE mine (
  mine_id INTEGER PRIMARY KEY,
  site_name TEXT,
  terrain TEXT,
  workers INTEGER,
  depth INTEGER
);
INSERT INTO mine VALUES
  (1, 'Kestrel', 'forest', 521, 544),
  (2, 'Frost', 'forest', 249, 793),
  (3, 'Indigo', 'mountain', 183, 737),
  (4, 'Delta', 'forest', 123, 133),
  (5, 'Ridge', 'desert', 791, 842),
  (6, 'Quartz', 'desert', 89, 725),
  (7, 'Velvet', 'desert', 273, 787);

CREATE TABLE gem (
  gem_id INTEGER PRIMARY KEY,
  nickname TEXT,
  colour TEXT,
  cut TEXT,
  weight INTEGER,
  cost INTEGER,
  mine_id INTEGER REFERENCES mine (mine_id)
);
INSERT INTO gem VALUES
  (1, 'Nova', 'white', 'round', 41, 462, 3),
  (2, 'Aspen', 'white', 'oval', 66, 3047, 1),
  (3, 'Harbor', 'blue', 'round', 2, 2968, 3),
  (4, 'Lark', 'white', 'square', 58, 2926, 2),
  (5, 'Thistle', 'red', 'square', 32, 5237, 4),
  (6, 'Mist', 'red', 'oval', 85, 2076, 2),
  (7, 'Amber', 'red', 'round', 57, 6541, 5),
  (8, 'Heron', 'green', 'oval', 19, 2034, 4),
  (9, 'Storm', 'green', 'oval', 38, 6543, 3),
  (10, 'Robin', 'green', 'square', 64, 5857, 1),
  (11, 'Atlas', 'blue', 'oval', 79, 6932, 3),
  (12, 'Birch', 'red', 'square', 62, 2579, 1),
  (13, 'Cobalt', 'white', 'square', 59, 1298, 3),
  (14, 'Violet', 'green', 'square', 28, 6506, 1),
  (15, 'Breeze', 'red', 'round', 13, 5742, 5),
  (16, 'Sparrow', 'red', 'round', 78, 3889, 4),
  (17, 'Linden', 'blue', 'square', 11, 3895, 5),
  (18, 'Drift', 'red', 'oval', 26, 1286, 2);
