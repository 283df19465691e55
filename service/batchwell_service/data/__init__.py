"""Items, and all that is done with them whatever their source or recipe."""
