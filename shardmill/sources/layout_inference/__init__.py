"""Infers the keys that a `Layout` leaves unset. The entry point is `probing.infer_layout`."""
