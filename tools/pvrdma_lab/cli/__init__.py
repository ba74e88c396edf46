# SPDX-License-Identifier: GPL-2.0-or-later
"""The program pvrdma-lab. From the bottom up:

  session.py  pvrdma-lab run, which also runs the script demo
  shell.py    pvrdma-lab shell
  adapter.py  whether an adapter of the host can serve as ibdev
  doctor.py   pvrdma-lab doctor
  options.py  the command line
  main.py     carrying the command line out
"""
