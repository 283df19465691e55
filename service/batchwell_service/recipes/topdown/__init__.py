"""Top-down pose samples: one person each, with heatmaps or SimCC labels."""
