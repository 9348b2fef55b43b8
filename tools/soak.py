#!/usr/bin/env python3
"""Runs many jobs, each with a fault at a random moment, and looks for hangs, orphans and litter."""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

PATIENCE = 60.0  # Seconds after which a job counts as hung.
TRIES = 30

# Whom each fault hits, by its depth below the launcher, and with which signal.
FAULTS = {
    "a rank is killed": (2, signal.SIGKILL),
    "a rank crashes": (2, signal.SIGSEGV),
    "a rank freezes": (2, signal.SIGSTOP),
    "a rank is told to stop": (2, signal.SIGUSR1),
    "the supervisor is killed": (1, signal.SIGKILL),
    "the launcher is killed": (0, signal.SIGKILL),
    "the launcher is told to stop": (0, signal.SIGTERM),
    "the launcher is interrupted": (0, signal.SIGINT),
}

# Each rank has a child that tries to get away.
RANK = 'ulimit -c 0; setsid sleep 1000 >/dev/null 2>&1 & exec "$@"'


class SoakError(Exception):
    """A job has broken a promise."""


def processes(mark: bytes) -> dict[int, int]:
    """The parent of each live process that has the mark among its variables."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark in (folder / "environ").read_bytes():
                found[int(folder.name)] = int(
                    (folder / "stat").read_text().rsplit(")", 1)[1].split()[1]
                )
    return found


def eventually(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


class Soak:
    def __init__(self, programs: Path, folder: Path, seed: int) -> None:
        self.programs = programs
        self.folder = folder
        self.random = random.Random(seed)
        self.variables = {**os.environ, "TMPDIR": str(folder), "SOAK": str(folder)}
        self.duration = 0.5  # Of a job, as far as the faults that came too late tell.
        self.mark = f"SOAK={folder}\0".encode()

    def start(self, restart: str) -> "subprocess.Popen[bytes]":
        launcher = [str(self.programs / "lockstep"), "run", "-n", str(self.random.randint(1, 4))]
        options = ["--restart", restart, "--stall-timeout", "2", "--grace", "5"]
        job = ["sh", "-c", RANK, "rank", str(self.programs / "lockstep-heat"), "plate", "saved"]
        return subprocess.Popen(
            [*launcher, *options, "--", *job],
            cwd=self.folder,
            env=self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )

    def finish(self, job: "subprocess.Popen[bytes]") -> str:
        try:
            output = job.communicate(timeout=PATIENCE)[0].decode()
        except subprocess.TimeoutExpired:
            job.kill()
            raise SoakError("it hangs") from None
        if not eventually(lambda: not processes(self.mark)):
            raise SoakError(f"it has left the processes {list(processes(self.mark))}")
        if litter := {path.name for path in self.folder.iterdir()} - {"plate", "saved"}:
            raise SoakError(f"it has left the files {litter}")
        return output

    def result(self) -> bytes:
        """Lets the job run to its end, takes its output, and makes room for a new one."""
        job = self.start("never")
        output = self.finish(job)
        if job.returncode != 0:
            raise SoakError(f"a job with no fault has failed:\n{output}")
        return self.take_result()

    def take_result(self) -> bytes:
        plate = (self.folder / "plate").read_bytes()
        subprocess.run(["rm", "-r", "plate", "saved"], cwd=self.folder, check=True)
        return plate

    def disturb(self, fault: str, within: float) -> tuple[int, bool]:
        """Runs one job with the fault. Returns its status, and whether it has noticed."""
        job = self.start(self.random.choice(["hardware", "always"]))
        time.sleep(self.random.uniform(0, within))
        depth, number = FAULTS[fault]
        parents = processes(self.mark)
        victims = [job.pid]
        for _ in range(depth):
            victims = [child for child, parent in parents.items() if parent in victims]
        if victims:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.random.choice(victims), number)
        output = self.finish(job)
        # A stall is status 1. A signal that comes before any handler ends its process.
        allowed = {0, 128 + number, -number, 1 if number == signal.SIGSTOP else 75}
        if job.returncode not in allowed:
            raise SoakError(f"its status is {job.returncode}:\n{output}")
        return job.returncode, job.returncode != 0 or "restart 1 of" in output

    def hit(self, fault: str, expected: bytes) -> int:
        """Runs jobs until the fault meets one, for a job may be over first. Returns its status."""
        for _ in range(TRIES):
            status, is_hit = self.disturb(fault, self.duration)
            if status == 0 and self.take_result() != expected:
                raise SoakError("its result differs")
            if is_hit:
                self.duration *= 1.05
                return status
            self.duration = max(0.05, self.duration * 0.7)
        raise SoakError(f"none of {TRIES} jobs has noticed")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--programs", type=Path, default=Path(__file__).parent.parent / "build/bin")
    arguments = parser.parse_args()
    counts: Counter[tuple[str, int]] = Counter()
    with tempfile.TemporaryDirectory(prefix="lockstep-soak-") as folder:
        soak = Soak(arguments.programs.resolve(), Path(folder), arguments.seed)
        expected = soak.result()
        for number in range(arguments.jobs):
            fault = list(FAULTS)[number % len(FAULTS)]
            try:
                counts[fault, soak.hit(fault, expected)] += 1
                if number == arguments.jobs - 1 and soak.result() != expected:
                    raise SoakError("the result after it differs")
            except SoakError as error:
                print(f"job {number}, in which {fault}: {error}", file=sys.stderr)
                return 1
    for (fault, status), count in sorted(counts.items()):
        print(f"{count:4} with status {status:3}: {fault}")
    print(f"{arguments.jobs} jobs, and no hang, orphan, leftover file or wrong result")
    return 0


if __name__ == "__main__":
    sys.exit(main())
