"""Bottom-up pose samples: heatmaps, part affinity fields and an ignore mask."""
