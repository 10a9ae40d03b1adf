CREATE TABLE clinic (id INTEGER PRIMARY KEY, name TEXT, state TEXT);
INSERT INTO clinic VALUES
  (1, 'Cedar', 'Michigan'),
  (2, 'Coral', 'Georgia'),
  (3, 'Reed', 'Michigan'),
  (4, 'Sage', 'New York'),
  (5, 'Wren', 'Michigan'),
  (6, 'Aspen', 'Michigan'),
  (7, 'Marsh', 'New York');

CREATE TABLE nurse (
  id INTEGER PRIMARY KEY, nickname TEXT, shift TEXT, contract TEXT, age INTEGER, salary INTEGER,
  clinic_id INTEGER REFERENCES clinic (id)
);
INSERT INTO nurse VALUES
  (1, 'Clover', 'NIGHT', 'VOLUNTEER', 88, 48, 7),
  (2, 'Jade', 'NIGHT', 'VOLUNTEER', 43, 84, 6),
  (3, 'Quartz', 'AFTERNOON', 'SEASONAL', 44, 64, 1),
  (4, 'Iris', 'NIGHT', 'FULL_TIME', 16, 95, 4),
  (5, 'Brook', 'MORNING', 'FULL_TIME', 12, 91, 2),
  (6, 'Sage', 'MORNING', 'VOLUNTEER', 61, 94, 1),
  (7, 'Willow', 'AFTERNOON', 'VOLUNTEER', 28, 50, 3),
  (8, 'Ember', 'AFTERNOON', 'FULL_TIME', 21, 20, 6),
  (9, 'Fern', 'MORNING', 'FULL_TIME', 40, 13, 4),
  (10, 'Pine', 'AFTERNOON', 'SEASONAL', 90, 74, 6),
  (11, 'Ridge', 'NIGHT', 'SEASONAL', 70, 11, 2),
  (12, 'Rowan', 'MORNING', 'FULL_TIME', 74, 40, 2),
  (13, 'Lark', 'AFTERNOON', 'FULL_TIME', 15, 58, 1),
  (14, 'Aspen', 'MORNING', 'VOLUNTEER', 25, 37, 2),
  (15, 'Slate', 'MORNING', 'FULL_TIME', 83, 32, 7),
  (16, 'Dune', 'AFTERNOON', 'FULL_TIME', 14, 30, 5),
  (17, 'Robin', 'NIGHT', 'SEASONAL', 50, 29, 7),
  (18, 'Juniper', 'NIGHT', 'VOLUNTEER', 39, 93, 3),
  (19, 'Harbor', 'MORNING', 'VOLUNTEER', 46, 52, 7),
  (20, 'Reed', 'MORNING', 'SEASONAL', 68, 49, 1),
  (21, 'Hazel', 'NIGHT', 'SEASONAL', 11, 68, 1),
  (22, 'Marsh', 'NIGHT', 'VOLUNTEER', 82, 75, 7);
