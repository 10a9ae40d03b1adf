CREATE TABLE team (id INTEGER PRIMARY KEY, name TEXT, region TEXT);
INSERT INTO team VALUES
  (1, 'Juniper', 'west'),
  (2, 'Fern', 'east'),
  (3, 'Maple', 'west'),
  (4, 'Grove', 'east'),
  (5, 'Vale', 'east'),
  (6, 'Amber', 'south'),
  (7, 'Linden', 'east');

CREATE TABLE employee (
  id INTEGER PRIMARY KEY, nickname TEXT, role TEXT, state TEXT, salary INTEGER, age INTEGER,
  team_id INTEGER REFERENCES team (id)
);
INSERT INTO employee VALUES
  (1, 'Coral', 'MANAGER', 'UT', 20, 94, 1),
  (2, 'Vale', 'ENGINEER', 'UT', 57, 38, 2),
  (3, 'Hazel', 'ENGINEER', 'UT', 46, 48, 6),
  (4, 'Juniper', 'ENGINEER', 'MI', 37, 52, 4),
  (5, 'Grove', 'ENGINEER', 'MI', 96, 24, 4),
  (6, 'Harbor', 'MANAGER', 'OH', 63, 41, 4),
  (7, 'Rowan', 'ENGINEER', 'UT', 88, 51, 7),
  (8, 'Thorn', 'ANALYST', 'MI', 42, 35, 2),
  (9, 'Robin', 'MANAGER', 'MI', 68, 56, 1),
  (10, 'Lark', 'ANALYST', 'UT', 31, 80, 7),
  (11, 'Linden', 'ENGINEER', 'UT', 60, 70, 4),
  (12, 'Opal', 'ANALYST', 'OH', 67, 60, 5),
  (13, 'Ridge', 'ANALYST', 'OH', 10, 21, 2),
  (14, 'Pine', 'MANAGER', 'MI', 35, 74, 6),
  (15, 'Jade', 'ANALYST', 'MI', 41, 57, 1),
  (16, 'Willow', 'ENGINEER', 'UT', 26, 10, 3),
  (17, 'Brook', 'ANALYST', 'OH', 61, 76, 7),
  (18, 'Ember', 'ANALYST', 'OH', 71, 59, 6),
  (19, 'Maple', 'ANALYST', 'OH', 29, 55, 4),
  (20, 'Cedar', 'MANAGER', 'UT', 40, 50, 3),
  (21, 'Pearl', 'MANAGER', 'UT', 34, 65, 3),
  (22, 'Flint', 'MANAGER', 'OH', 89, 87, 4);
