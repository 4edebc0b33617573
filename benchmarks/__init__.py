"""Times shardmill against peer scripts. Run `python -m benchmarks --help`."""
