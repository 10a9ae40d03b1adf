CREATE TABLE room (
  room_id INTEGER PRIMARY KEY,
  room_name TEXT,
  wing TEXT,
  area INTEGER,
  visitors INTEGER
);
INSERT INTO room VALUES
  (1, 'Robin', 'west', 180, 2183),
  (2, 'Oasis', 'east', 95, 4125),
  (3, 'Basil', 'east', 147, 102),
  (4, 'Pine', 'west', 165, 3781),
  (5, 'Indigo', 'central', 299, 278),
  (6, 'Glade', 'central', 175, 277),
  (7, 'Shadow', 'west', 84, 2764);

CREATE TABLE painting (
  painting_id INTEGER PRIMARY KEY,
  title TEXT,
  style TEXT,
  medium TEXT,
  width INTEGER,
  worth INTEGER,
  room_id INTEGER REFERENCES room (room_id)
);
INSERT INTO painting VALUES
  (1, 'Coral', 'baroque', 'ink', 59, 6511, 1),
  (2, 'Thunder', 'baroque', 'ink', 282, 3305, 1),
  (3, 'Tulip', 'modern', 'ink', 64, 3829, 5),
  (4, 'Meadow', 'baroque', 'ink', 180, 5134, 1),
  (5, 'Rowan', 'modern', 'chalk', 166, 8004, 5),
  (6, 'Iris', 'abstract', 'chalk', 67, 1938, 3),
  (7, 'Lotus', 'modern', 'oil', 186, 3755, 5),
  (8, 'Sparrow', 'modern', 'oil', 81, 284, 4),
  (9, 'Jasper', 'abstract', 'chalk', 278, 3987, 5),
  (10, 'Ivory', 'abstract', 'ink', 20, 6823, 2),
  (11, 'Lark', 'abstract', 'chalk', 43, 3369, 5),
  (12, 'Saffron', 'baroque', 'ink', 152, 6814, 2),
  (13, 'River', 'baroque', 'oil', 89, 3966, 5),
  (14, 'Dawn', 'abstract', 'chalk', 223, 3801, 2),
  (15, 'Summit', 'abstract', 'chalk', 245, 7465, 3),
  (16, 'Finch', 'naive', 'chalk', 198, 5088, 2),
  (17, 'Holly', 'naive', 'ink', 241, 3283, 4),
  (18, 'Heron', 'abstract', 'ink', 289, 8904, 3);
