"""The dashboard server and the components of its pages."""
