CREATE TABLE line (
  line_id INTEGER PRIMARY KEY,
  name TEXT,
  power TEXT,
  length_km INTEGER,
  top_speed INTEGER
);
INSERT INTO line VALUES
  (1, 'Coastal', 'steam', 75, 242),
  (2, 'Highland', 'electric', 183, 73),
  (3, 'Valley', 'diesel', 468, 128),
  (4, 'Harbour', 'steam', 395, 222),
  (5, 'Forest', 'electric', 367, 201),
  (6, 'Circle', 'electric', 444, 233),
  (7, 'Moorland', 'diesel', 146, 171);

CREATE TABLE station (
  station_id INTEGER PRIMARY KEY,
  name TEXT,
  region TEXT,
  status TEXT,
  passengers INTEGER,
  elevation INTEGER,
  line_id INTEGER REFERENCES line (line_id)
);
INSERT INTO station VALUES
  (1, 'Ashford Gate', 'south', 'seasonal', 5142, 140, 6),
  (2, 'Mill Cross', 'west', 'open', 3572, 97, 6),
  (3, 'Elm Park', 'east', 'closed', 6515, 136, 1),
  (4, 'Saltmarsh', 'north', 'seasonal', 1374, 1211, 1),
  (5, 'Quarry Road', 'south', 'open', 2910, 746, 4),
  (6, 'High Tor', 'south', 'closed', 2469, 410, 1),
  (7, 'Kingsbridge', 'east', 'closed', 639, 1095, 7),
  (8, 'Old Wharf', 'south', 'open', 540, 1362, 3),
  (9, 'Larkhill', 'north', 'open', 1933, 137, 7),
  (10, 'Foxhollow', 'east', 'open', 1847, 788, 3),
  (11, 'Stonebeck', 'north', 'seasonal', 2751, 221, 4),
  (12, 'Redcliff', 'west', 'closed', 5750, 506, 1),
  (13, 'Willow End', 'south', 'seasonal', 2423, 423, 1),
  (14, 'Eastmere', 'west', 'open', 570, 418, 5),
  (15, 'Crow Hill', 'north', 'closed', 605, 231, 1),
  (16, 'Longmeadow', 'north', 'closed', 782, 71, 3),
  (17, 'Bell Lane', 'north', 'open', 2367, 72, 6),
  (18, 'Thornby', 'east', 'open', 798, 1300, 6);
