# SPDX-License-Identifier: GPL-2.0-or-later
# "make help" lists the targets. tools/rig/__main__.py carries them out.

PREFIX ?= /usr/local
export PREFIX

TARGETS = all help demo check check-long check-libvirt lint bench fuzz \
	coverage install deb patches clean

.PHONY: $(TARGETS)
.NOTPARALLEL:

# Ctrl-C is held back until the rig is ready for it.
$(TARGETS):
	@/usr/bin/env --block-signal=INT PYTHONPATH=tools \
		/usr/bin/python3 -B -m rig $@
