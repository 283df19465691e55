"""Starts and stops a service, a worker or local mode."""
