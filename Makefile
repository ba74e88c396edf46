# SPDX-License-Identifier: GPL-2.0-or-later
# The front door. "make help" lists the targets, which are in tools/rig.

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
