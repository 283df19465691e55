"""The Batchwell service. Its interface is the command line and the pipelines file."""
