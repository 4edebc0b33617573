"""Executes a Beam graph, on local worker processes or on a remote runner."""
