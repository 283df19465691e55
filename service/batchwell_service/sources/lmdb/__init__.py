"""Images in an LMDB, as BasicSR lays them out."""
