"""Compiled loops over planes. They are imported where they are first used."""
