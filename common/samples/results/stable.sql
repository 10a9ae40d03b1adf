CREATE TABLE trainer (
  trainer_id INTEGER PRIMARY KEY,
  trainer_name TEXT,
  county TEXT,
  wins INTEGER,
  fee INTEGER
);
INSERT INTO trainer VALUES
  (1, 'Velvet', 'north', 136, 420),
  (2, 'Violet', 'north', 94, 495),
  (3, 'Jasper', 'south', 27, 614),
  (4, 'Dawn', 'south', 7, 166),
  (5, 'Garnet', 'west', 54, 233),
  (6, 'Thunder', 'west', 147, 563),
  (7, 'Tulip', 'north', 110, 835);

CREATE TABLE horse (
  horse_id INTEGER PRIMARY KEY,
  horse_name TEXT,
  breed TEXT,
  coat TEXT,
  age INTEGER,
  speed INTEGER,
  trainer_id INTEGER REFERENCES trainer (trainer_id)
);
INSERT INTO horse VALUES
  (1, 'Quartz', 'arabian', 'brown', 15, 64, 4),
  (2, 'Storm', 'arabian', 'grey', 6, 49, 1),
  (3, 'Dusk', 'pony', 'brown', 25, 51, 5),
  (4, 'Fable', 'pony', 'grey', 27, 25, 4),
  (5, 'Heron', 'arabian', 'brown', 18, 65, 2),
  (6, 'Meadow', 'shire', 'black', 29, 58, 1),
  (7, 'Ember', 'shire', 'black', 17, 40, 5),
  (8, 'Juniper', 'arabian', 'brown', 20, 55, 4),
  (9, 'Ivory', 'pony', 'brown', 8, 27, 4),
  (10, 'Linden', 'pony', 'brown', 28, 33, 1),
  (11, 'Cobalt', 'mustang', 'grey', 14, 22, 2),
  (12, 'Olive', 'shire', 'grey', 21, 29, 5),
  (13, 'Mist', 'mustang', 'black', 30, 34, 2),
  (14, 'Finch', 'arabian', 'grey', 32, 38, 4),
  (15, 'Lark', 'arabian', 'grey', 2, 47, 5),
  (16, 'Ridge', 'arabian', 'grey', 34, 42, 4),
  (17, 'Cedar', 'mustang', 'black', 11, 48, 5),
  (18, 'Orchid', 'arabian', 'black', 3, 62, 3);
