"""Plan: fixes the schema and assigns samples to shards."""
