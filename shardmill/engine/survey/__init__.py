"""The optional pass before the scan, for the decisions that depend on all samples."""
