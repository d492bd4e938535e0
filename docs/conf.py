"""Sphinx's settings for the manual, which `make docs` builds.

The source folder is the top of the checkout, so a relative link means the same as on GitHub.
"""

import lfmmi_plugin

project = "lfmmi-plugin"
release = lfmmi_plugin.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_external_toc"]

include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/**"]
exclude_patterns = [".*", "build", "runs"]  # These are large, and need not even be searched.
external_toc_path = "docs/toc.yml"

myst_heading_anchors = 6
myst_enable_extensions = ["html_image"]
smartquotes_action = "D"  # Dashes only: the quotes in docstrings are those of Python's strings.

default_role = "literal"  # Docstrings put code between single backticks.
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False
autodoc_preserve_defaults = True
napoleon_use_param = False  # Arguments that share a description then stay together.
napoleon_custom_sections = [("Attributes", "params_style")]
python_use_unqualified_type_names = True
maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False
html_copy_source = False
html_static_path = ["site.css"]
html_css_files = ["site.css"]
