CREATE TABLE airport (id INTEGER PRIMARY KEY, name TEXT, city TEXT);
INSERT INTO airport VALUES
  (1, 'Jade', 'DUBLIN'),
  (2, 'Harbor', 'TOKYO'),
  (3, 'Marsh', 'TOKYO'),
  (4, 'Juniper', 'TOKYO'),
  (5, 'Moss', 'DUBLIN'),
  (6, 'Reed', 'TOKYO'),
  (7, 'Olive', 'PARIS');

CREATE TABLE passenger (
  id INTEGER PRIMARY KEY, nickname TEXT, tier TEXT, payment TEXT, age INTEGER, miles INTEGER,
  airport_id INTEGER REFERENCES airport (id)
);
INSERT INTO passenger VALUES
  (1, 'Slate', 'platinum', 'CHEQUE', 26, 44, 7),
  (2, 'Sparrow', 'bronze', 'CASH', 75, 74, 4),
  (3, 'Olive', 'platinum', 'CASH', 93, 98, 6),
  (4, 'Hazel', 'silver', 'BANK_TRANSFER', 91, 14, 6),
  (5, 'Grove', 'platinum', 'BANK_TRANSFER', 47, 91, 3),
  (6, 'Willow', 'silver', 'BANK_TRANSFER', 72, 17, 5),
  (7, 'Heath', 'silver', 'CHEQUE', 31, 97, 7),
  (8, 'Reed', 'bronze', 'CASH', 71, 43, 4),
  (9, 'Ember', 'bronze', 'CASH', 66, 35, 2),
  (10, 'Marsh', 'silver', 'CHEQUE', 23, 36, 7),
  (11, 'Quartz', 'platinum', 'CHEQUE', 92, 20, 4),
  (12, 'Birch', 'silver', 'BANK_TRANSFER', 80, 38, 2),
  (13, 'Fern', 'bronze', 'CHEQUE', 53, 65, 1),
  (14, 'Thorn', 'silver', 'BANK_TRANSFER', 19, 46, 6),
  (15, 'Iris', 'platinum', 'BANK_TRANSFER', 38, 16, 2),
  (16, 'Rowan', 'platinum', 'BANK_TRANSFER', 84, 21, 3),
  (17, 'Opal', 'silver', 'CHEQUE', 86, 88, 1),
  (18, 'Brook', 'platinum', 'CASH', 12, 37, 4),
  (19, 'Pine', 'bronze', 'BANK_TRANSFER', 79, 63, 1),
  (20, 'Aspen', 'bronze', 'CASH', 73, 26, 3),
  (21, 'Cedar', 'silver', 'BANK_TRANSFER', 78, 53, 7),
  (22, 'Clover', 'silver', 'CASH', 98, 77, 1);
