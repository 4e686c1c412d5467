"""Benchmarks: `make bench` runs every file in suites/, and `make bench ONLY=NAME` one."""
