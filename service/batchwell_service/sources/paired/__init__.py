"""Gives each picture of a source its partners: masks, depth maps and second pictures."""
