CREATE TABLE studio (
  studio_id INTEGER PRIMARY KEY,
  company TEXT,
  country TEXT,
  founded INTEGER,
  staff INTEGER
);
INSERT INTO studio VALUES
  (1, 'Flint', 'Canada', 1999, 689),
  (2, 'Orchid', 'Canada', 1978, 224),
  (3, 'Zephyr', 'Japan', 1977, 368),
  (4, 'Briar', 'Canada', 1990, 482),
  (5, 'Glade', 'Canada', 2005, 66),
  (6, 'Lotus', 'Canada', 1981, 439),
  (7, 'Garnet', 'Canada', 1983, 254);

CREATE TABLE game (
  game_id INTEGER PRIMARY KEY,
  title TEXT,
  genre TEXT,
  platform TEXT,
  price INTEGER,
  players INTEGER,
  studio_id INTEGER REFERENCES studio (studio_id)
);
INSERT INTO game VALUES
  (1, 'Willow', 'puzzle', 'desktop', 27, 6078, 3),
  (2, 'Fable', 'sports', 'desktop', 40, 4180, 4),
  (3, 'Heron', 'sports', 'desktop', 39, 3512, 4),
  (4, 'Marble', 'puzzle', 'desktop', 46, 243, 1),
  (5, 'Hazel', 'racing', 'console', 12, 5896, 4),
  (6, 'Aspen', 'racing', 'desktop', 45, 4416, 2),
  (7, 'Juniper', 'racing', 'desktop', 5, 5723, 2),
  (8, 'Oasis', 'puzzle', 'phone', 76, 5553, 1),
  (9, 'Dawn', 'strategy', 'phone', 53, 140, 2),
  (10, 'Laurel', 'puzzle', 'console', 70, 6716, 1),
  (11, 'Storm', 'sports', 'console', 58, 2626, 2),
  (12, 'Frost', 'puzzle', 'phone', 63, 8749, 4),
  (13, 'Holly', 'puzzle', 'console', 15, 7421, 3),
  (14, 'Falcon', 'racing', 'desktop', 21, 4190, 2),
  (15, 'Dusk', 'puzzle', 'console', 14, 1435, 2),
  (16, 'Kestrel', 'sports', 'desktop', 13, 1452, 4),
  (17, 'Summit', 'sports', 'phone', 11, 4132, 1),
  (18, 'Tulip', 'puzzle', 'desktop', 55, 4476, 3);
