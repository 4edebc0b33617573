"""Scan: runs filters and measures statistics."""
