"""Sinks, which turn batches into the bytes of shards."""
