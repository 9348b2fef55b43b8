"""Frozen at version 1: never edit this to follow a change."""

import lockstep
from lockstep.multiprocessing import Pool, Process, Queue, spawn, which_numa


def rank_plus(number):
    return lockstep.world.rank + number


def put(queue, item):
    queue.put(item)


if __name__ == "__main__":
    assert spawn(rank_plus, ranks=2, args=[5], restart="never", grace=5) == [5, 6]
    queue = Queue()
    process = Process(target=put, args=[queue], kwargs={"item": 1}, numa=which_numa(device=0))
    process.start()
    assert queue.get() == 1
    process.join(timeout=100)
    assert (process.exitcode, process.verdict) == (0, None)
    with Pool(1) as pool:
        assert pool.map(abs, [-1]) == [1]
    assert (lockstep.spawn, lockstep.which_numa) == (spawn, which_numa)
