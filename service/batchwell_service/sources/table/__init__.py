"""Rows in Parquet, Arrow, CSV or JSON lines, with pictures inside them or beside them."""
