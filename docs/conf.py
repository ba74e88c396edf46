# SPDX-License-Identifier: GPL-2.0-or-later
"""Sphinx's settings for the manual, which "make manual" builds."""

from pathlib import Path

import qapidoc
from docutils.parsers.rst import directives

CHECKOUT = Path(__file__).parents[1]

project = "pvrdma"
version = release = (CHECKOUT / "VERSION").read_text().strip()

# The extension is in QEMU's source tree. QEMU 10.0 needs :transmogrify: for
# the cross-references that later versions always make, and they refuse it.
extensions = ["qapidoc"]
qapidoc_srctree = str(CHECKOUT / "qapi")
qapidoc.QAPIDocDirective.option_spec["transmogrify"] = directives.flag

nitpicky = True
# QAPI's built-in types have no entry to link to.
nitpick_ignore = [("qapi:type", name) for name in ("boolean", "int", "string")]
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
html_domain_indices = False
