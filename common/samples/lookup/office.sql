CREATE TABLE branch (id INTEGER PRIMARY KEY, name TEXT, tier TEXT);
INSERT INTO branch VALUES
  (1, 'Sparrow', 'GOLD'),
  (2, 'Aspen', 'PLATINUM'),
  (3, 'Olive', 'PLATINUM'),
  (4, 'Brook', 'PLATINUM'),
  (5, 'Grove', 'BRONZE'),
  (6, 'Hazel', 'BRONZE'),
  (7, 'Sage', 'GOLD');

CREATE TABLE clerk (
  id INTEGER PRIMARY KEY, nickname TEXT, contract TEXT, city TEXT, salary INTEGER, age INTEGER,
  branch_id INTEGER REFERENCES branch (id)
);
INSERT INTO clerk VALUES
  (1, 'Pearl', 'full time', 'MADRID', 25, 46, 1),
  (2, 'Rowan', 'volunteer', 'MADRID', 40, 52, 4),
  (3, 'Dune', 'volunteer', 'CHICAGO', 64, 83, 3),
  (4, 'Quartz', 'seasonal', 'BERLIN', 56, 90, 4),
  (5, 'Fern', 'volunteer', 'BERLIN', 60, 42, 6),
  (6, 'Harbor', 'volunteer', 'CHICAGO', 33, 77, 3),
  (7, 'Ridge', 'volunteer', 'BERLIN', 55, 82, 5),
  (8, 'Lark', 'seasonal', 'MADRID', 96, 50, 7),
  (9, 'Flint', 'seasonal', 'CHICAGO', 28, 72, 7),
  (10, 'Birch', 'full time', 'MADRID', 75, 78, 1),
  (11, 'Juniper', 'volunteer', 'MADRID', 70, 26, 7),
  (12, 'Hazel', 'full time', 'CHICAGO', 24, 14, 4),
  (13, 'Sparrow', 'full time', 'BERLIN', 95, 33, 4),
  (14, 'Linden', 'seasonal', 'BERLIN', 17, 57, 5),
  (15, 'Heath', 'seasonal', 'BERLIN', 94, 13, 6),
  (16, 'Onyx', 'full time', 'CHICAGO', 91, 59, 4),
  (17, 'Olive', 'full time', 'MADRID', 30, 30, 2),
  (18, 'Aspen', 'full time', 'MADRID', 29, 31, 4),
  (19, 'Cedar', 'volunteer', 'MADRID', 85, 98, 3),
  (20, 'Thorn', 'volunteer', 'CHICAGO', 32, 74, 5),
  (21, 'Iris', 'seasonal', 'CHICAGO', 19, 84, 3),
  (22, 'Opal', 'full time', 'MADRID', 86, 55, 2);
