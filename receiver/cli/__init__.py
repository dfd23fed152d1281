"""The `receiver` command. Each module adds its commands to the group when it is imported."""

from receiver.cli import (  # noqa: F401
    agents,
    batches,
    guard,
    init,
    inspect,
    maintenance,
    replay,
    results,
    runs,
    sends,
    serve,
    show,
)
from receiver.cli.process import receiver, run_to_exit
from receiver.util import tracing

__all__ = ["main", "receiver"]


def main() -> None:
    try:
        run_to_exit(receiver)
    finally:
        tracing.flush()
