"""Text and Excel tables, and all detection of a table's layout."""
