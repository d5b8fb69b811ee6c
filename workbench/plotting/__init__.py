"""The theme, shared plots, and the sections that pages, notebooks and reports are built from."""
