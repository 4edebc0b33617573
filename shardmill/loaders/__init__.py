"""Batches for training, as numpy arrays, for TensorFlow and for PyTorch."""
