"""The programs around the daemon: `dsecctl`, the benchmarks, their harness, and the demo."""
