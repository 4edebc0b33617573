"""Write: encodes and compresses shards."""
