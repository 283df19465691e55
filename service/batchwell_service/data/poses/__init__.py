"""People, their skeletons and their outlines."""
