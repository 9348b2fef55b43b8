#!/usr/bin/env python3
"""Times an epoch of the reference job beside PyTorch, and prints a Markdown table.

The configurations take turns, round after round, on the same processors. A figure is the median
of all epochs but each run's first, which includes one-off work on both sides.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
PROGRAMS = HERE.parents[1] / "build" / "bin"
EPOCHS = "5"


def output_of(command: list[str | Path], variables: dict[str, str]) -> str:
    try:
        result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    except OSError as error:
        sys.exit(f"cannot start {command[0]}: {error.strerror}")
    if result.returncode != 0:
        sys.exit(f"{command[0]} exited with status {result.returncode}:\n{result.stderr}")
    return result.stdout


def time_lockstep(data: Path, ranks: int, threads: int) -> list[float]:
    launcher: list[str | Path] = [PROGRAMS / "lockstep", "run", "-n", str(ranks), "--"]
    flags: list[str | Path] = ["--data", data, "--epochs", EPOCHS, "--progress", "json"]
    lines = output_of(
        [*launcher, PROGRAMS / "lockstep-fashion", *flags], {"LOCKSTEP_THREADS": str(threads)}
    )
    results = json.loads(lines.splitlines()[-1])
    if results["accuracy"] < 0.85:
        sys.exit(f"lockstep-fashion reached an accuracy of only {results['accuracy']}")
    return [float(seconds) for seconds in results["epoch_seconds"]]


def time_pytorch(python: str, data: Path, ranks: int, threads: int) -> list[float]:
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    job: list[str | Path] = [HERE / "peers" / "train_torch.py", "--data", data, "--epochs", EPOCHS]
    lines = output_of(
        [python, *(torchrun if ranks > 1 else []), *job],
        {"OMP_NUM_THREADS": str(threads), "GLOO_SOCKET_IFNAME": "lo"},
    )
    return [float(seconds) for seconds in re.findall(r"^epoch \d+ ([\d.]+) s", lines, re.MULTILINE)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="one that has PyTorch and NumPy")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")

    runtimes: dict[str, Callable[[int, int], list[float]]] = {
        "Lockstep": lambda ranks, threads: time_lockstep(args.data, ranks, threads),
        "PyTorch": lambda ranks, threads: time_pytorch(args.python, args.data, ranks, threads),
    }
    epochs: dict[tuple[str, int, int], list[float]] = {
        (name, *layout): [] for name in runtimes for layout in [(2, 1), (1, 2), (1, 1)]
    }
    for _ in range(args.rounds):
        for (name, ranks, threads), seconds in epochs.items():
            seconds += runtimes[name](ranks, threads)[1:]

    medians = {key: statistics.median(seconds) for key, seconds in epochs.items()}
    best = min(median for key, median in medians.items() if key[0] == "PyTorch")
    print("| Runtime | Ranks | Threads | Seconds an epoch | Speed against PyTorch's best |")
    print("| --- | --- | --- | --- | --- |")
    for (name, ranks, threads), median in medians.items():
        print(f"| {name} | {ranks} | {threads} | {median:.3f} | {best / median:.2f} |")


if __name__ == "__main__":
    main()
