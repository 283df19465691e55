"""Brokers take tasks and give back frames."""
