CREATE TABLE supplier (
  supplier_id INTEGER PRIMARY KEY,
  company TEXT,
  country TEXT,
  founded INTEGER,
  staff INTEGER
);
INSERT INTO supplier VALUES
  (1, 'Northmill', 'Kenya', 1996, 227),
  (2, 'Blue Kettle', 'Italy', 1957, 219),
  (3, 'Oak and Iron', 'Japan', 2008, 40),
  (4, 'Sunfield', 'Italy', 1982, 128),
  (5, 'Copper Lane', 'Italy', 1963, 51),
  (6, 'Tall Pine', 'Japan', 1952, 287),
  (7, 'Riverstone', 'Kenya', 1955, 222);

CREATE TABLE product (
  product_id INTEGER PRIMARY KEY,
  title TEXT,
  category TEXT,
  colour TEXT,
  price INTEGER,
  stock INTEGER,
  supplier_id INTEGER REFERENCES supplier (supplier_id)
);
INSERT INTO product VALUES
  (1, 'Teapot', 'garden', 'red', 66, 254, 3),
  (2, 'Ladle', 'office', 'red', 90, 176, 7),
  (3, 'Trowel', 'office', 'black', 71, 230, 5),
  (4, 'Stapler', 'kitchen', 'red', 57, 148, 4),
  (5, 'Kite', 'kitchen', 'red', 102, 38, 2),
  (6, 'Lantern', 'office', 'black', 43, 61, 6),
  (7, 'Notebook', 'toys', 'red', 62, 263, 6),
  (8, 'Whisk', 'kitchen', 'black', 77, 215, 4),
  (9, 'Hose', 'office', 'green', 61, 85, 3),
  (10, 'Puzzle', 'garden', 'green', 49, 78, 3),
  (11, 'Desk Lamp', 'garden', 'green', 41, 251, 6),
  (12, 'Skillet', 'kitchen', 'black', 34, 216, 6),
  (13, 'Rake', 'kitchen', 'green', 104, 21, 6),
  (14, 'Binder', 'garden', 'red', 26, 40, 5),
  (15, 'Spinning Top', 'kitchen', 'red', 92, 286, 5),
  (16, 'Colander', 'toys', 'green', 13, 294, 7),
  (17, 'Planter', 'toys', 'red', 76, 161, 3),
  (18, 'Ruler', 'garden', 'green', 70, 175, 6);
