"""Publish: commits the shards and the manifest."""
