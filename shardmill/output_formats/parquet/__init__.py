"""Parquet shards, whose row groups any worker can encode and any reader can decode alone."""
