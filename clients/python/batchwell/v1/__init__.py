"""Generated from proto/batchwell/v1 by `./dev proto`."""
