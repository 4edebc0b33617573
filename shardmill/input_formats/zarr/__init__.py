"""Zarr 2 and 3. zarr parses metadata and decodes chunks, but its event loop is never started."""
