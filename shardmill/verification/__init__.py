"""Reads a finished dataset's samples from their sources again, to check or to show them."""
