"""A Flink session cluster on this machine, for trying and testing pipelines. Not installed."""
