"""The little that the scripts share: SQL, its tasks, and reward normalisation."""
