"""The source for TFRecord files."""
