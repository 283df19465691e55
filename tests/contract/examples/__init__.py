"""Each module's `entries(folder)` writes small data there, and returns pipeline entries by name.

Together they must use every registered source and recipe. An entry needs at least six rows.
"""
