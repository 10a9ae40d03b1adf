CREATE TABLE artist (id INTEGER PRIMARY KEY, name TEXT, country TEXT);
INSERT INTO artist VALUES
  (1, 'Hazel', 'Kenya'),
  (2, 'Ridge', 'France'),
  (3, 'Maple', 'Kenya'),
  (4, 'Birch', 'Mexico'),
  (5, 'Harbor', 'Mexico'),
  (6, 'Opal', 'Kenya'),
  (7, 'Pearl', 'France');

CREATE TABLE statue (
  id INTEGER PRIMARY KEY, title TEXT, material TEXT, condition TEXT, height INTEGER, year INTEGER,
  artist_id INTEGER REFERENCES artist (id)
);
INSERT INTO statue VALUES
  (1, 'Heath', 'WOOD', 'USED', 67, 2016, 7),
  (2, 'Marsh', 'LEATHER', 'DAMAGED', 93, 1964, 4),
  (3, 'Iris', 'STEEL', 'DAMAGED', 90, 1961, 6),
  (4, 'Olive', 'LEATHER', 'USED', 83, 1951, 3),
  (5, 'Birch', 'STEEL', 'NEW', 54, 1968, 5),
  (6, 'Onyx', 'WOOD', 'NEW', 22, 2011, 7),
  (7, 'Jade', 'STEEL', 'USED', 73, 1970, 4),
  (8, 'Sage', 'WOOD', 'DAMAGED', 39, 2007, 1),
  (9, 'Thorn', 'STEEL', 'USED', 98, 1955, 1),
  (10, 'Linden', 'WOOD', 'NEW', 47, 1972, 1),
  (11, 'Slate', 'WOOD', 'USED', 79, 1976, 2),
  (12, 'Maple', 'LEATHER', 'NEW', 37, 1999, 2),
  (13, 'Quartz', 'STEEL', 'NEW', 96, 2012, 5),
  (14, 'Hazel', 'STEEL', 'NEW', 20, 1989, 6),
  (15, 'Aspen', 'WOOD', 'DAMAGED', 63, 1965, 5),
  (16, 'Wren', 'LEATHER', 'NEW', 26, 1979, 3),
  (17, 'Pearl', 'STEEL', 'USED', 91, 2015, 6),
  (18, 'Harbor', 'LEATHER', 'NEW', 66, 1963, 4),
  (19, 'Sparrow', 'LEATHER', 'DAMAGED', 41, 1977, 1),
  (20, 'Cedar', 'WOOD', 'DAMAGED', 82, 1982, 6),
  (21, 'Fern', 'STEEL', 'DAMAGED', 81, 1980, 4),
  (22, 'Coral', 'LEATHER', 'DAMAGED', 27, 2001, 2);
