"""WebDataset shards, indexed once and read by offset."""
