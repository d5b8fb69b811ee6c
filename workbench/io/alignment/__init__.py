"""Join, resample and align recordings, whatever their format."""
