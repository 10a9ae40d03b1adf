CREATE TABLE agent (id INTEGER PRIMARY KEY, name TEXT, region TEXT);
INSERT INTO agent VALUES
  (1, 'Ridge', 'east'),
  (2, 'Aspen', 'central'),
  (3, 'Cedar', 'east'),
  (4, 'Robin', 'central'),
  (5, 'Moss', 'east'),
  (6, 'Reed', 'west'),
  (7, 'Pine', 'west');

CREATE TABLE ticket (
  id INTEGER PRIMARY KEY, title TEXT, priority TEXT, weekday TEXT, hours INTEGER, cost INTEGER,
  agent_id INTEGER REFERENCES agent (id)
);
INSERT INTO ticket VALUES
  (1, 'Iris', '2_normal', 'THU', 21, 90, 5),
  (2, 'Marsh', '1_low', 'TUE', 34, 77, 5),
  (3, 'Jade', '1_low', 'WED', 14, 71, 6),
  (4, 'Slate', '1_low', 'THU', 19, 34, 4),
  (5, 'Juniper', '1_low', 'THU', 73, 97, 3),
  (6, 'Rowan', '3_urgent', 'THU', 57, 31, 5),
  (7, 'Wren', '2_normal', 'TUE', 53, 33, 1),
  (8, 'Onyx', '1_low', 'THU', 67, 84, 7),
  (9, 'Flint', '3_urgent', 'WED', 59, 81, 6),
  (10, 'Cedar', '2_normal', 'TUE', 80, 62, 7),
  (11, 'Heath', '3_urgent', 'THU', 25, 15, 7),
  (12, 'Moss', '2_normal', 'TUE', 58, 79, 1),
  (13, 'Grove', '2_normal', 'WED', 10, 41, 7),
  (14, 'Quartz', '1_low', 'WED', 78, 58, 5),
  (15, 'Vale', '3_urgent', 'TUE', 36, 61, 2),
  (16, 'Olive', '1_low', 'THU', 17, 12, 3),
  (17, 'Fern', '3_urgent', 'WED', 86, 94, 5),
  (18, 'Aspen', '2_normal', 'WED', 81, 96, 3),
  (19, 'Lark', '1_low', 'THU', 91, 66, 4),
  (20, 'Thorn', '2_normal', 'TUE', 83, 48, 3),
  (21, 'Dune', '3_urgent', 'THU', 23, 92, 2),
  (22, 'Brook', '2_normal', 'TUE', 12, 24, 7);
