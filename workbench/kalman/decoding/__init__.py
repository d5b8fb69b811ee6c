"""The methods behind `Decoder`, and their nested cross-validation."""
