"""HDF5 and the formats built on it: netCDF-4, MATLAB v7.3, NeXus and PyTables."""
