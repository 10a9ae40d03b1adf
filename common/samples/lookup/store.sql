CREATE TABLE customer (id INTEGER PRIMARY KEY, name TEXT, state TEXT);
INSERT INTO customer VALUES
  (1, 'Grove', 'AZ'),
  (2, 'Clover', 'AZ'),
  (3, 'Reed', 'UT'),
  (4, 'Lark', 'AZ'),
  (5, 'Marsh', 'AZ'),
  (6, 'Harbor', 'UT'),
  (7, 'Moss', 'IL');

CREATE TABLE purchase (
  id INTEGER PRIMARY KEY, code TEXT, status TEXT, payment TEXT, total INTEGER, quantity INTEGER,
  customer_id INTEGER REFERENCES customer (id)
);
INSERT INTO purchase VALUES
  (1, 'P-826', 'pending', 'CASH', 73, 14, 6),
  (2, 'P-250', 'shipped', 'CASH', 88, 11, 7),
  (3, 'P-351', 'shipped', 'VOUCHER', 55, 64, 3),
  (4, 'P-820', 'shipped', 'CASH', 27, 87, 7),
  (5, 'P-202', 'pending', 'CASH', 67, 94, 4),
  (6, 'P-405', 'shipped', 'CHEQUE', 31, 38, 3),
  (7, 'P-864', 'shipped', 'VOUCHER', 96, 63, 7),
  (8, 'P-963', 'shipped', 'CASH', 54, 58, 6),
  (9, 'P-683', 'packed', 'VOUCHER', 33, 39, 6),
  (10, 'P-449', 'shipped', 'CASH', 76, 10, 1),
  (11, 'P-714', 'pending', 'CHEQUE', 17, 77, 7),
  (12, 'P-755', 'packed', 'CHEQUE', 64, 50, 2),
  (13, 'P-128', 'packed', 'CHEQUE', 15, 82, 7),
  (14, 'P-534', 'pending', 'CASH', 40, 75, 6),
  (15, 'P-380', 'packed', 'VOUCHER', 59, 40, 4),
  (16, 'P-315', 'pending', 'CASH', 39, 52, 6),
  (17, 'P-696', 'shipped', 'CHEQUE', 85, 27, 2),
  (18, 'P-769', 'packed', 'CHEQUE', 53, 66, 7),
  (19, 'P-800', 'pending', 'VOUCHER', 98, 45, 6),
  (20, 'P-814', 'packed', 'VOUCHER', 71, 71, 5),
  (21, 'P-235', 'packed', 'VOUCHER', 86, 55, 1),
  (22, 'P-911', 'shipped', 'CASH', 14, 19, 2);
