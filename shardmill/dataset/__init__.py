"""The stored form of a dataset: a directory of shards with a manifest."""
