CREATE TABLE studio (id INTEGER PRIMARY KEY, name TEXT, country TEXT);
INSERT INTO studio VALUES
  (1, 'Quartz', 'Mexico'),
  (2, 'Ember', 'Egypt'),
  (3, 'Cedar', 'Egypt'),
  (4, 'Moss', 'Japan'),
  (5, 'Opal', 'Egypt'),
  (6, 'Birch', 'Egypt'),
  (7, 'Marsh', 'Japan');

CREATE TABLE film (
  id INTEGER PRIMARY KEY, title TEXT, genre TEXT, language TEXT, minutes INTEGER, budget INTEGER,
  studio_id INTEGER REFERENCES studio (id)
);
INSERT INTO film VALUES
  (1, 'Flint', 'DRAMA', 'FR', 78, 11, 5),
  (2, 'Birch', 'HORROR', 'HI', 44, 41, 4),
  (3, 'Ridge', 'DRAMA', 'KO', 75, 67, 3),
  (4, 'Grove', 'DRAMA', 'FR', 21, 39, 7),
  (5, 'Lark', 'ROMANCE', 'FR', 79, 44, 6),
  (6, 'Linden', 'HORROR', 'KO', 28, 61, 5),
  (7, 'Fern', 'DRAMA', 'HI', 43, 96, 7),
  (8, 'Pearl', 'HORROR', 'HI', 14, 85, 1),
  (9, 'Slate', 'HORROR', 'KO', 87, 71, 3),
  (10, 'Opal', 'DRAMA', 'FR', 74, 15, 7),
  (11, 'Heath', 'HORROR', 'HI', 57, 94, 7),
  (12, 'Reed', 'ROMANCE', 'HI', 91, 48, 2),
  (13, 'Onyx', 'DRAMA', 'FR', 55, 90, 5),
  (14, 'Cedar', 'ROMANCE', 'KO', 19, 25, 4),
  (15, 'Hazel', 'DRAMA', 'HI', 40, 40, 7),
  (16, 'Juniper', 'DRAMA', 'KO', 35, 55, 3),
  (17, 'Iris', 'ROMANCE', 'FR', 97, 14, 4),
  (18, 'Thorn', 'ROMANCE', 'KO', 73, 21, 7),
  (19, 'Willow', 'HORROR', 'HI', 68, 29, 2),
  (20, 'Moss', 'ROMANCE', 'KO', 10, 84, 7),
  (21, 'Jade', 'HORROR', 'FR', 48, 68, 6),
  (22, 'Wren', 'ROMANCE', 'KO', 89, 74, 7);
