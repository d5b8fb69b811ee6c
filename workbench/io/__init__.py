"""Recordings and results: reading, writing and examples."""
