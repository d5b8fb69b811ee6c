"""A regular package, so that it shadows the `tests` package that sleap-io installs."""
