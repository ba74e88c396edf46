# SPDX-License-Identifier: GPL-2.0-or-later
"""A checked all-to-all, and a large ping-pong between the first and last."""

import random

from mpi4py import MPI

world = MPI.COMM_WORLD
ranks = range(world.size)


def message(source, target, size):
    return random.Random(source * 100 + target).randbytes(size)


for size in 1, 1000, 100000:
    received = bytearray(size * world.size)
    world.Alltoall(b"".join(message(world.rank, to, size) for to in ranks),
                   received)
    assert received == b"".join(message(of, world.rank, size) for of in ranks)

large = message(0, 0, 8 << 20)
received = bytearray(len(large))
if world.rank == ranks[0]:
    world.Send(large, ranks[-1])
    world.Recv(received, ranks[-1])
    assert received == large
elif world.rank == ranks[-1]:
    world.Recv(received, 0)
    world.Send(received, 0)
world.Barrier()
print("checked")
