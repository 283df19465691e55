"""For each file format, what its library alone would misread, let pass or needlessly refuse."""
