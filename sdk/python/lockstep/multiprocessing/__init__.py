"""Child processes that are bound to a NUMA node and watched, and whole jobs started from Python."""

from lockstep.multiprocessing._numa import which_numa
from lockstep.multiprocessing._process import Pool, Process, Queue
from lockstep.multiprocessing._spawn import spawn

__all__ = ["Pool", "Process", "Queue", "spawn", "which_numa"]
