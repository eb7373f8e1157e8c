"""Private daemons, clusters, servers and networks, which tests and benchmarks both use."""
