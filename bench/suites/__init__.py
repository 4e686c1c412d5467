"""One file a suite, each with `run(bench: Bench) -> Iterator[Table]`."""
