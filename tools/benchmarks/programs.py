"""Installs and builds what the benchmarks run, and runs it."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build"
PEERS = BUILD / "peers"
TORCH = BUILD / "torch"

Command = list[str | Path]


@dataclass
class Result:
    output: str
    peak_mib: float  # Of the largest process.

    def rows(self) -> list[list[str]]:
        return [line.split() for line in self.output.splitlines()]


def run(command: Command, variables: dict[str, str] | None = None) -> Result:
    """With Lockstep's default settings. A failure ends this program."""
    plain = {name: value for name, value in os.environ.items() if not name.startswith("LOCKSTEP_")}
    plain |= {"XDG_CONFIG_HOME": str(PEERS), **(variables or {})}
    try:
        with subprocess.Popen(command, env=plain, stdout=subprocess.PIPE, text=True) as process:
            output = process.stdout.read() if process.stdout else ""
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
    except OSError as error:
        sys.exit(f"cannot start {command[0]}: {error.strerror}")
    if process.returncode != 0:
        sys.exit(f"{output}{command[0]} exited with status {process.returncode}")
    return Result(output, usage.ru_maxrss / 1024)


def launch(ranks: int, *command: str | Path) -> Command:
    return [BUILD / "bin/lockstep", "run", "-n", str(ranks), "--", *command]


def prepare() -> None:
    run([ROOT / "tools/install-packages", "build", "test", "benchmarks"])
    if not shutil.which("micromamba"):
        sys.exit("Taskflow and PyTorch come from conda-forge: put micromamba on the PATH")
    run([ROOT / "tools/install-python"])
    if not (PEERS / "conda/include/taskflow").exists():
        run(
            [
                "micromamba",
                "create",
                "-qy",
                "-p",
                PEERS / "conda",
                "-c",
                "conda-forge",
                "taskflow=4.0",
            ]
        )
    run(["cmake", "-S", ROOT, "--preset", "test"])
    run(["cmake", "--build", BUILD, "--target", "benchmarks", "core_stub"])
    peers: dict[str, Command] = {
        "serial": ["g++", "task_graphs.cpp", "-DPEER_SERIAL"],
        "taskflow": [
            "g++",
            "task_graphs.cpp",
            "-DPEER_TASKFLOW",
            "-idirafter",
            PEERS / "conda/include",
        ],
        "all_reduce_mpi": ["mpicxx.openmpi", "all_reduce_mpi.cpp"],
        "matmul_onednn": ["g++", "matmul_onednn.cpp", "-ldnnl"],
        "empty": ["g++", "empty.cpp"],
    }
    for name, (compiler, source, *flags) in peers.items():
        run([compiler, "-O2", "-std=c++20", HERE / "peers" / source, *flags, "-o", PEERS / name])
