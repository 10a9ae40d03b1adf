CREATE TABLE publisher (id INTEGER PRIMARY KEY, name TEXT, country TEXT);
INSERT INTO publisher VALUES
  (1, 'Coral', 'BR'),
  (2, 'Juniper', 'BR'),
  (3, 'Jade', 'BR'),
  (4, 'Moss', 'MX'),
  (5, 'Grove', 'EG'),
  (6, 'Linden', 'MX'),
  (7, 'Ember', 'BR');

CREATE TABLE book (
  id INTEGER PRIMARY KEY, title TEXT, genre TEXT, language TEXT, pages INTEGER, price INTEGER,
  publisher_id INTEGER REFERENCES publisher (id)
);
INSERT INTO book VALUES
  (1, 'Robin', 'science fiction', 'RU', 51, 24, 4),
  (2, 'Willow', 'science fiction', 'AR', 95, 83, 4),
  (3, 'Clover', 'science fiction', 'RU', 82, 48, 1),
  (4, 'Hazel', 'science fiction', 'AR', 21, 55, 7),
  (5, 'Jade', 'drama', 'AR', 22, 77, 7),
  (6, 'Fern', 'science fiction', 'RU', 12, 25, 3),
  (7, 'Vale', 'comedy', 'AR', 32, 58, 5),
  (8, 'Coral', 'comedy', 'RU', 13, 30, 3),
  (9, 'Thorn', 'science fiction', 'HI', 91, 71, 6),
  (10, 'Pearl', 'comedy', 'AR', 54, 49, 3),
  (11, 'Birch', 'drama', 'AR', 58, 97, 1),
  (12, 'Quartz', 'comedy', 'HI', 81, 41, 4),
  (13, 'Flint', 'comedy', 'HI', 90, 11, 6),
  (14, 'Maple', 'comedy', 'RU', 35, 84, 4),
  (15, 'Linden', 'drama', 'AR', 17, 93, 2),
  (16, 'Reed', 'drama', 'RU', 73, 32, 2),
  (17, 'Marsh', 'comedy', 'HI', 67, 43, 3),
  (18, 'Onyx', 'comedy', 'AR', 86, 66, 4),
  (19, 'Sage', 'drama', 'HI', 25, 65, 3),
  (20, 'Brook', 'science fiction', 'HI', 55, 57, 6),
  (21, 'Cedar', 'drama', 'HI', 33, 20, 7),
  (22, 'Olive', 'comedy', 'RU', 70, 27, 4);
