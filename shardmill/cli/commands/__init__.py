"""The commands that are not pipelines."""
