#!/usr/bin/env python3
"""What a killed rank costs a job of 2 ranks: under healing, under a restart, and under torchrun."""

import argparse
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from measures import LOCKSTEP, TORCHRUN
from programs import BUILD, HERE, TORCH, Command

PYTHON = TORCH / "bin/python"
RUN: Command = [LOCKSTEP, "run", "-n", "2"]
WAYS: dict[str, tuple[Command, str]] = {
    "Healing": ([*RUN, "--heal", "--", PYTHON], "lockstep"),
    "Restarting": ([*RUN, "--restart", "always", "--max-restarts", "99", "--", PYTHON], "lockstep"),
    "torchrun": ([PYTHON, *TORCHRUN, "--max-restarts=99"], "ddp"),
}


class Line(NamedTuple):
    step: int
    time: float
    process: int
    ranks: int


class Job:
    def __init__(self, folder: Path) -> None:
        self._log = folder / "steps"
        self._log.touch()

    def lines(self) -> list[Line]:
        rows = map(str.split, self._log.read_text().split("\n")[:-1])
        return [Line(int(a), float(b), int(c), int(d)) for a, b, c, d in rows]

    def wait_until_whole(self, since: float) -> None:
        while not any(each.time > since and each.ranks == 2 for each in self.lines()[-2:]):
            if time.monotonic() > since + 120:
                raise SystemExit("the job makes no step on 2 ranks")
            time.sleep(0.5)

    def kill_a_rank(self) -> float:
        os.kill(self.lines()[-1].process, signal.SIGKILL)
        return time.monotonic()

    def first_times(self) -> list[float]:
        """When each step was first done."""
        return sorted({each.step: each.time for each in reversed(self.lines())}.values())


@contextmanager
def running(way: str, model: str) -> Iterator[Job]:
    launcher, runner = WAYS[way]
    variables = {
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": str(BUILD / "python"),
    }
    with tempfile.TemporaryDirectory() as folder:
        job, command = (
            Job(Path(folder)),
            [*launcher, HERE / "endless_job.py", model, runner, folder],
        )
        with subprocess.Popen(
            command, env=os.environ | variables, stderr=subprocess.DEVNULL
        ) as process:
            try:
                job.wait_until_whole(time.monotonic())
                yield job
            finally:
                process.terminate()


def pause_after(times: list[float], fault: float) -> float:
    """The longest time between two new steps, of the three that a fault may have hit."""
    place = next(place for place, each in enumerate(times) if each > fault)
    return max(times[each] - times[each - 1] for each in range(place, place + 3))


def minutes(way: str, count: int) -> str:
    """Each has 20 quiet seconds, which give the job's own pace, and then a fault."""
    with running(way, "gpt-small") as job:
        time.sleep(5)
        faults = []
        for _ in range(count):
            time.sleep(20)
            faults.append(job.kill_a_rank())
            time.sleep(40)
        times = job.first_times()
    quiet = sum(fault - 20 <= each < fault for fault in faults for each in times)
    done = sum(faults[0] - 20 <= each < faults[-1] + 40 for each in times)
    pause = statistics.median(pause_after(times, fault) for fault in faults)
    return f"| {way} | {pause:.1f} s | {done / count:.0f} | {done / quiet / 3:.0%} |"


def small_model_pauses(count: int) -> list[float]:
    with running("Healing", "small") as job:
        faults = []
        for _ in range(count):
            faults.append(job.kill_a_rank())
            job.wait_until_whole(faults[-1] + 1)
        return [pause_after(job.first_times(), fault) for fault in faults]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=int, default=3, help="for each way")
    count = parser.parse_args().minutes
    pauses = small_model_pauses(9)
    median, longest = statistics.median(pauses), max(pauses)
    print(f"A small model's step with a death: {median:.3f} s, and at most {longest:.3f} s\n")
    print(
        "| Way | Until the next new step | New steps a minute | Useful time |\n"
        + "| --- " * 4
        + "|"
    )
    for way in WAYS:
        print(minutes(way, count), flush=True)


if __name__ == "__main__":
    main()
