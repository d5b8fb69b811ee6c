"""One module for each command of `workbench`."""
