"""NumPy, MATLAB and HDF5 files."""
