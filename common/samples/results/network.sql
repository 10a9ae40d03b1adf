CREATE TABLE channel (
  channel_id INTEGER PRIMARY KEY,
  brand TEXT,
  language TEXT,
  launched INTEGER,
  revenue INTEGER
);
INSERT INTO channel VALUES
  (1, 'Heron', 'English', 1977, 4933),
  (2, 'Thistle', 'English', 1965, 4695),
  (3, 'Blaze', 'Spanish', 2001, 3414),
  (4, 'Dusk', 'Spanish', 1992, 448),
  (5, 'Linden', 'French', 2014, 1043),
  (6, 'Aspen', 'English', 1996, 2624),
  (7, 'Pine', 'English', 1989, 5009);

CREATE TABLE program (
  program_id INTEGER PRIMARY KEY,
  heading TEXT,
  topic TEXT,
  slot TEXT,
  minutes INTEGER,
  viewers INTEGER,
  channel_id INTEGER REFERENCES channel (channel_id)
);
INSERT INTO program VALUES
  (1, 'Ember', 'news', 'evening', 95, 3492, 2),
  (2, 'Lotus', 'travel', 'night', 53, 6136, 1),
  (3, 'Velvet', 'science', 'morning', 67, 554, 4),
  (4, 'Birch', 'science', 'morning', 137, 5678, 5),
  (5, 'Garnet', 'science', 'evening', 105, 6906, 3),
  (6, 'Juniper', 'news', 'evening', 33, 4810, 3),
  (7, 'River', 'cooking', 'morning', 145, 3786, 4),
  (8, 'Moss', 'cooking', 'morning', 23, 5931, 3),
  (9, 'Robin', 'cooking', 'evening', 25, 7716, 5),
  (10, 'Oasis', 'travel', 'night', 166, 5371, 5),
  (11, 'Ridge', 'travel', 'morning', 92, 4597, 3),
  (12, 'Rowan', 'cooking', 'night', 98, 1529, 5),
  (13, 'Basil', 'news', 'night', 21, 7897, 2),
  (14, 'Falcon', 'travel', 'evening', 34, 7928, 4),
  (15, 'Olive', 'travel', 'night', 57, 717, 5),
  (16, 'Atlas', 'news', 'evening', 163, 6453, 2),
  (17, 'Thunder', 'travel', 'night', 14, 6305, 1),
  (18, 'Saffron', 'science', 'evening', 36, 6637, 3);
