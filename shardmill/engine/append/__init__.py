"""Selects what an append must convert."""
