"""Speed, beside peers and floors. `make bench` runs it; docs/benchmarks.md holds the figures and the method."""
