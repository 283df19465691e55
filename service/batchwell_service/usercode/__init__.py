"""Runs code that a pipelines file names: seeded, fingerprinted, and with its errors explained."""
