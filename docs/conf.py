# SPDX-License-Identifier: GPL-2.0-or-later
"""Sphinx's settings for the manual, which "make manual" builds."""

from pathlib import Path

DOCS = Path(__file__).parent

project = "pvrdma"
version = release = (DOCS.parent / "VERSION").read_text().strip()

nitpicky = True
highlight_language = "none"
# Options and commands must stay as they are typed.
smartquotes = False

# This theme comes with Sphinx, and fetches no font from the network.
html_theme = "alabaster"
html_theme_options = {"page_width": "1200px", "sidebar_width": "260px",
                      "body_max_width": "none", "show_powered_by": False}
html_sidebars = {"**": ["about.html", "navigation.html", "searchbox.html"]}
html_copy_source = False
html_show_copyright = False
html_use_index = False
