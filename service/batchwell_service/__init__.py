"""The Batchwell service. Its interface is the command line, the pipelines file and `extend`."""
