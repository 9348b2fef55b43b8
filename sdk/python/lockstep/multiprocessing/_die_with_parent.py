"""A program: with `PARENT COMMAND...` it becomes the command, which dies with its parent.

Doing this between fork and exec could deadlock a parent that has threads.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() == int(sys.argv[1]):
        # Python ignores these two, which the launcher would take for its caller's wish.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        os.execv(sys.argv[2], sys.argv[2:])
