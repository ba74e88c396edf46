# SPDX-License-Identifier: GPL-2.0-or-later
"""lab-ctl, by which a guest commands its lab. From the bottom up:

  values.py    the values that people type, here and to pvrdma-lab
  barrier.py   waiting until every node has come as far
  commands.py  what each command of lab-ctl does
  channel.py   taking requests from a guest, and replying
"""
