"""Batches of one shape each, from pictures of many."""
