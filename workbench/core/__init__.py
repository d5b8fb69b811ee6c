"""What every layer uses: recordings, validation, settings, errors, the model interface and the registry."""
