"""Sources divide input files into partitions and read partitions as batches."""
