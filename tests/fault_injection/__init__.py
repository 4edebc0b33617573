"""Runs every pipeline into kills and failing disks, and holds what is left against a clean run."""
