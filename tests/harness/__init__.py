"""Real processes, sockets and data for the tests and the benchmarks."""
