CREATE TABLE trainer (id INTEGER PRIMARY KEY, name TEXT, shift TEXT);
INSERT INTO trainer VALUES
  (1, 'Reed', 'MORNING'),
  (2, 'Birch', 'NIGHT'),
  (3, 'Harbor', 'MORNING'),
  (4, 'Iris', 'NIGHT'),
  (5, 'Onyx', 'AFTERNOON'),
  (6, 'Sparrow', 'AFTERNOON'),
  (7, 'Cedar', 'AFTERNOON');

CREATE TABLE member (
  id INTEGER PRIMARY KEY, nickname TEXT, tier TEXT, level TEXT, age INTEGER, visits INTEGER,
  trainer_id INTEGER REFERENCES trainer (id)
);
INSERT INTO member VALUES
  (1, 'Sage', 'silver', 'INTERMEDIATE', 86, 23, 2),
  (2, 'Hazel', 'platinum', 'INTERMEDIATE', 59, 62, 2),
  (3, 'Aspen', 'gold', 'INTERMEDIATE', 21, 57, 4),
  (4, 'Dune', 'platinum', 'EXPERT', 52, 32, 2),
  (5, 'Wren', 'gold', 'INTERMEDIATE', 12, 56, 5),
  (6, 'Onyx', 'silver', 'ADVANCED', 90, 43, 2),
  (7, 'Cedar', 'gold', 'EXPERT', 92, 14, 1),
  (8, 'Moss', 'silver', 'EXPERT', 95, 78, 4),
  (9, 'Coral', 'platinum', 'ADVANCED', 35, 80, 6),
  (10, 'Quartz', 'platinum', 'EXPERT', 51, 86, 6),
  (11, 'Maple', 'platinum', 'ADVANCED', 13, 36, 3),
  (12, 'Harbor', 'gold', 'EXPERT', 19, 44, 7),
  (13, 'Rowan', 'silver', 'ADVANCED', 54, 38, 2),
  (14, 'Willow', 'gold', 'ADVANCED', 83, 74, 7),
  (15, 'Slate', 'platinum', 'INTERMEDIATE', 55, 98, 5),
  (16, 'Thorn', 'gold', 'ADVANCED', 93, 61, 3),
  (17, 'Ember', 'silver', 'ADVANCED', 46, 75, 4),
  (18, 'Ridge', 'silver', 'INTERMEDIATE', 81, 60, 1),
  (19, 'Sparrow', 'silver', 'ADVANCED', 79, 51, 5),
  (20, 'Fern', 'platinum', 'EXPERT', 30, 97, 6),
  (21, 'Marsh', 'platinum', 'INTERMEDIATE', 64, 25, 2),
  (22, 'Pearl', 'gold', 'EXPERT', 72, 81, 4);
