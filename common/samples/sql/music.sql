CREATE TABLE band (
  band_id INTEGER PRIMARY KEY,
  band_name TEXT,
  city TEXT,
  formed INTEGER,
  fans INTEGER
);
INSERT INTO band VALUES
  (1, 'Paper Moons', 'Oslo', 1995, 1741),
  (2, 'Static Bloom', 'Oslo', 2013, 750),
  (3, 'The Low Tides', 'Lima', 1976, 3552),
  (4, 'Velvet Gears', 'Lagos', 1997, 9464),
  (5, 'Night Orchard', 'Lagos', 1992, 8167),
  (6, 'Glass Harbour', 'Lagos', 2008, 9492),
  (7, 'Tin Sparrows', 'Lima', 2015, 3699);

CREATE TABLE album (
  album_id INTEGER PRIMARY KEY,
  title TEXT,
  genre TEXT,
  format TEXT,
  minutes INTEGER,
  sales INTEGER,
  band_id INTEGER REFERENCES band (band_id)
);
INSERT INTO album VALUES
  (1, 'First Frost', 'rock', 'vinyl', 33, 1070, 4),
  (2, 'Amber Hours', 'rock', 'vinyl', 86, 4525, 2),
  (3, 'Slow Signal', 'rock', 'vinyl', 72, 8710, 3),
  (4, 'Far Fields', 'techno', 'cassette', 45, 8220, 7),
  (5, 'Small Fires', 'folk', 'digital', 79, 1213, 3),
  (6, 'Undertow', 'folk', 'vinyl', 42, 1955, 3),
  (7, 'Kiln', 'jazz', 'digital', 69, 2672, 3),
  (8, 'Late Train', 'jazz', 'cassette', 52, 5504, 1),
  (9, 'Salt Air', 'jazz', 'vinyl', 50, 394, 1),
  (10, 'Blue Static', 'rock', 'cassette', 44, 3559, 5),
  (11, 'Daybreak', 'jazz', 'cassette', 24, 5195, 1),
  (12, 'Hollow Bells', 'jazz', 'vinyl', 82, 7529, 7),
  (13, 'Wintering', 'folk', 'vinyl', 38, 2027, 4),
  (14, 'Open Water', 'techno', 'cassette', 85, 8012, 1),
  (15, 'Afterglow', 'folk', 'vinyl', 25, 5607, 4),
  (16, 'Long Shadows', 'folk', 'digital', 90, 6389, 5),
  (17, 'Iron Rain', 'techno', 'digital', 57, 4510, 1),
  (18, 'Half Light', 'jazz', 'cassette', 23, 6690, 1);
