"""The broker for many machines. docs/architecture.md lists its keys."""
