"""The parts of `batchwell.transformers.Trainer`."""
