CREATE TABLE enclosure (
  enclosure_id INTEGER PRIMARY KEY,
  label TEXT,
  climate TEXT,
  area INTEGER,
  built INTEGER
);
INSERT INTO enclosure VALUES
  (1, 'Fern House', 'desert', 1832, 1973),
  (2, 'Dune Walk', 'tropical', 198, 2016),
  (3, 'Ice Bay', 'tropical', 1718, 1996),
  (4, 'Canopy', 'polar', 2349, 1998),
  (5, 'Red Rocks', 'tropical', 2329, 2009),
  (6, 'Frost Point', 'polar', 913, 1978),
  (7, 'Lagoon', 'desert', 410, 2011);

CREATE TABLE animal (
  animal_id INTEGER PRIMARY KEY,
  nickname TEXT,
  species TEXT,
  origin TEXT,
  age INTEGER,
  weight INTEGER,
  enclosure_id INTEGER REFERENCES enclosure (enclosure_id)
);
INSERT INTO animal VALUES
  (1, 'Pebble', 'penguin', 'wild', 9, 538, 4),
  (2, 'Biscuit', 'otter', 'wild', 13, 217, 4),
  (3, 'Comet', 'otter', 'captive', 16, 387, 4),
  (4, 'Maple', 'gecko', 'captive', 3, 278, 4),
  (5, 'Ziggy', 'camel', 'captive', 6, 348, 7),
  (6, 'Mango', 'gecko', 'rescue', 11, 65, 7),
  (7, 'Pepper', 'otter', 'rescue', 18, 512, 7),
  (8, 'Clover', 'otter', 'wild', 31, 286, 5),
  (9, 'Waffles', 'camel', 'wild', 29, 590, 2),
  (10, 'Nimbus', 'penguin', 'wild', 8, 370, 6),
  (11, 'Button', 'gecko', 'wild', 12, 130, 6),
  (12, 'Echo', 'camel', 'wild', 34, 517, 1),
  (13, 'Sprout', 'penguin', 'rescue', 19, 543, 4),
  (14, 'Domino', 'otter', 'captive', 7, 223, 6),
  (15, 'Truffle', 'camel', 'rescue', 1, 96, 6),
  (16, 'Bramble', 'camel', 'wild', 14, 279, 2),
  (17, 'Noodle', 'penguin', 'rescue', 33, 256, 5),
  (18, 'Pickle', 'otter', 'rescue', 22, 395, 4);
