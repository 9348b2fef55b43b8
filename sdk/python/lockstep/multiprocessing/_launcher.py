"""Runs `lockstep run` on this process's behalf: it gets our signals, and does not outlive us."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from lockstep._life_cycle import COMMAND
from lockstep.multiprocessing._command import ENDING_SIGNALS

_PASSED_ON = *ENDING_SIGNALS, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP


def run_launcher(
    arguments: Sequence[str], variables: Mapping[str, str], descriptors: Sequence[int]
) -> tuple[int, int | None]:
    """Returns its status, and the first signal that has asked this process to end meanwhile."""
    launcher: subprocess.Popen[bytes] | None = None
    received: list[int] = []

    def pass_on(number: int, _: object = None) -> None:
        received.append(number)
        if launcher is not None:
            launcher.send_signal(number)
            if number == signal.SIGTSTP:
                os.kill(os.getpid(), signal.SIGSTOP)
                launcher.send_signal(signal.SIGCONT)

    # Only the main thread can pass signals on. Then the launcher must not get the terminal's too,
    # or it would take one Ctrl-C for two.
    is_main = threading.current_thread() is threading.main_thread()
    wrapper = [sys.executable, "-P", "-S", str(Path(__file__).with_name("_die_with_parent.py"))]
    with ExitStack() as stack:
        for number in _PASSED_ON if is_main else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                stack.callback(signal.signal, number, signal.signal(number, pass_on))
        started = subprocess.Popen(
            [*wrapper, str(os.getpid()), str(COMMAND), "run", *arguments],
            env=variables,
            pass_fds=descriptors,
            start_new_session=is_main,
        )
        stack.enter_context(started)
        stack.callback(started.kill)  # If the handler of some other signal raises.
        launcher, early = started, received.copy()
        for each in early:
            pass_on(each)
        status = launcher.wait()
    return status, next((number for number in received if number in ENDING_SIGNALS), None)
