"""The `lockstep` command of an installed package."""

import os
import signal
import sys

from lockstep._life_cycle import COMMAND


def main() -> None:
    # Python ignores these two, which the launcher would take for its caller's wish.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(COMMAND, [str(COMMAND), *sys.argv[1:]])


if __name__ == "__main__":
    main()
