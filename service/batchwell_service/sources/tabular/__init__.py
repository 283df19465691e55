"""Reads files of rows, for the `table` source and for a folder's metadata."""
