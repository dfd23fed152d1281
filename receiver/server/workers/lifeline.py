"""Ends a worker, and the processes that its handlers started, when the sidecar is gone.

The lifeline is a pipe that nobody writes to. Only the sidecar holds its other end, so it
closes exactly when the sidecar ends, however that happens.
"""

import fcntl
import os
import signal
import threading

from receiver.util.forks import keep_from_children


def die_with_sidecar(lifeline: int) -> None:
    """Kill this process's group, which the worker leads, as soon as the lifeline closes."""
    os.set_inheritable(lifeline, False)
    keep_from_children(lifeline)
    # The thread works on every system, and while the event loop is blocked. But it needs the GIL,
    # which C code may hold for long. So where the kernel can send the signal itself, it does.
    if hasattr(fcntl, "F_SETSIG"):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=_watch, args=[lifeline], name="receiver.lifeline", daemon=True).start()


def _watch(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(os.getpid(), signal.SIGKILL)
