# SPDX-License-Identifier: GPL-2.0-or-later
# "make help" lists the targets. tools/rig/__main__.py carries them out.

PREFIX ?= /usr/local
export PREFIX

TARGETS = all help demo check check-long check-libvirt lint bench fuzz \
	coverage install deb bundle patches clean

.PHONY: $(TARGETS)
.NOTPARALLEL:

# Debian's packages of Python modules are for its own Python.
PYTHON := $(firstword $(wildcard /usr/bin/python3) python3)
# Ctrl-C is held back until the rig is ready for it, if env can do that.
HOLD := $(shell /usr/bin/env --block-signal=INT /bin/sh -c : 2>/dev/null && \
	echo --block-signal=INT)

$(TARGETS):
	@/usr/bin/env $(HOLD) PYTHONPATH="tools$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(PYTHON) -B -m rig $@
