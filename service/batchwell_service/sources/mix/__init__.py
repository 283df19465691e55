"""Several sources as one, each with a share of every epoch."""
