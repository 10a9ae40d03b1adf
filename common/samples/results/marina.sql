CREATE TABLE dock (
  dock_id INTEGER PRIMARY KEY,
  label TEXT,
  material TEXT,
  depth INTEGER,
  rent INTEGER
);
INSERT INTO dock VALUES
  (1, 'Willow', 'steel', 16, 341),
  (2, 'Indigo', 'concrete', 15, 818),
  (3, 'Garnet', 'steel', 12, 646),
  (4, 'Meadow', 'wood', 9, 754),
  (5, 'Violet', 'wood', 26, 472),
  (6, 'Basil', 'steel', 2, 481),
  (7, 'Dawn', 'steel', 14, 966);

CREATE TABLE boat (
  boat_id INTEGER PRIMARY KEY,
  name TEXT,
  kind TEXT,
  flag TEXT,
  length INTEGER,
  crew INTEGER,
  dock_id INTEGER REFERENCES dock (dock_id)
);
INSERT INTO boat VALUES
  (1, 'Cedar', 'tug', 'Chile', 90, 23, 3),
  (2, 'Mercury', 'canoe', 'Chile', 57, 17, 2),
  (3, 'Winter', 'yacht', 'Malta', 61, 5, 2),
  (4, 'Kestrel', 'canoe', 'Norway', 17, 11, 3),
  (5, 'Zephyr', 'tug', 'Chile', 60, 25, 3),
  (6, 'Sage', 'canoe', 'Chile', 32, 28, 2),
  (7, 'Opal', 'canoe', 'Norway', 75, 33, 5),
  (8, 'Ivory', 'canoe', 'Malta', 72, 35, 1),
  (9, 'Topaz', 'canoe', 'Norway', 79, 6, 1),
  (10, 'Moss', 'ferry', 'Chile', 9, 9, 5),
  (11, 'Iris', 'ferry', 'Norway', 27, 19, 1),
  (12, 'Finch', 'tug', 'Malta', 5, 29, 5),
  (13, 'Spruce', 'canoe', 'Malta', 91, 13, 3),
  (14, 'Sparrow', 'canoe', 'Norway', 66, 32, 2),
  (15, 'Fern', 'canoe', 'Chile', 80, 7, 5),
  (16, 'Glade', 'ferry', 'Norway', 86, 36, 2),
  (17, 'Onyx', 'tug', 'Chile', 19, 39, 4),
  (18, 'Dusk', 'tug', 'Chile', 20, 37, 2);
