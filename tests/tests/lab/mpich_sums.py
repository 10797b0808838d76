"""Sums 1 MiB with mpi4py: five times without blocking, and then once with."""

from array import array

from mpi4py import MPI

COUNT = 1 << 18
world = MPI.COMM_WORLD
own = array("f", [world.rank + 1]) * COUNT
totals = [array("f", [0]) * COUNT for _ in range(6)]

MPI.Request.Waitall([world.Iallreduce(own, total) for total in totals[:5]])
world.Allreduce(own, totals[5])
assert all(total == array("f", [3]) * COUNT for total in totals)
