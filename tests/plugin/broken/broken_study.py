"""A plugin that fails to import."""

raise ImportError("a dependency is missing")
