CREATE TABLE faculty (
  faculty_id INTEGER PRIMARY KEY,
  name TEXT,
  site TEXT,
  budget INTEGER,
  opened INTEGER
);
INSERT INTO faculty VALUES
  (1, 'Lark', 'riverside', 323, 1900),
  (2, 'Winter', 'downtown', 3378, 1967),
  (3, 'Holly', 'hillside', 1542, 1949),
  (4, 'Storm', 'hillside', 739, 1901),
  (5, 'Amber', 'downtown', 3522, 1927),
  (6, 'Indigo', 'riverside', 3542, 1905),
  (7, 'Summit', 'riverside', 1783, 1987);

CREATE TABLE course (
  course_id INTEGER PRIMARY KEY,
  course_title TEXT,
  term TEXT,
  level TEXT,
  credits INTEGER,
  seats INTEGER,
  faculty_id INTEGER REFERENCES faculty (faculty_id)
);
INSERT INTO course VALUES
  (1, 'Falcon', 'summer', 'basic', 20, 232, 4),
  (2, 'Birch', 'spring', 'basic', 40, 156, 5),
  (3, 'Mercury', 'winter', 'advanced', 9, 239, 1),
  (4, 'Fable', 'summer', 'basic', 18, 131, 5),
  (5, 'Frost', 'spring', 'middle', 22, 226, 5),
  (6, 'Finch', 'winter', 'middle', 17, 275, 2),
  (7, 'Robin', 'winter', 'advanced', 4, 142, 2),
  (8, 'Cricket', 'winter', 'middle', 15, 133, 4),
  (9, 'Cobalt', 'autumn', 'middle', 11, 163, 1),
  (10, 'Willow', 'summer', 'middle', 19, 58, 3),
  (11, 'Hazel', 'autumn', 'advanced', 25, 215, 3),
  (12, 'Saffron', 'autumn', 'middle', 14, 291, 1),
  (13, 'Spruce', 'spring', 'basic', 38, 119, 5),
  (14, 'Harbor', 'winter', 'advanced', 12, 208, 4),
  (15, 'Tulip', 'spring', 'middle', 28, 178, 3),
  (16, 'Quartz', 'autumn', 'advanced', 26, 218, 5),
  (17, 'Raven', 'autumn', 'advanced', 32, 143, 2),
  (18, 'Violet', 'autumn', 'middle', 10, 257, 3);
