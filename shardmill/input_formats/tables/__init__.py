"""Tables, read with pyarrow: a row is a sample and a column is a feature."""
