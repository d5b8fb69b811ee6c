"""Sphinx configuration. `make docs` builds the manual and the API reference."""

from importlib import metadata

project = "Neuro workbench"
release = metadata.version("neuro-workbench")

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "numpydoc"]
# The source directory is the repository, so that links work both here and in the Markdown files.
include_patterns = ["README.md", "CHANGELOG.md", "docs", "docs/*.md", "data", "data/README.md"]
root_doc = "docs/index"
html_theme = "furo"
html_show_copyright = False
default_role = "literal"
myst_heading_anchors = 3

autodoc_default_options = {"members": True, "inherited-members": "Parameterized, Module, tuple"}
autodoc_member_order = "bysource"
autodoc_typehints = "none"
numpydoc_show_class_members = False
numpydoc_class_members_toctree = False
