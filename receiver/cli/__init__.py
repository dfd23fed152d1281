"""The `receiver` command."""

import click

from receiver.cli import (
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
from receiver.cli.process import run_to_exit
from receiver.util import tracing


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="a2a-receiver", message="%(package)s %(version)s")
def receiver() -> None:
    """Receive A2A push notifications, and hand each distinct update to its handlers once.

    \b
    To begin:  receiver init && receiver replay samples && receiver serve
    Exit 0: done. 1: something was refused or failed. 2: a wrong call or setting.
    """
    tracing.configure()


for _command in (
    serve.serve,
    replay.replay,
    guard.guard,
    inspect.status,
    sends.sends,
    inspect.tasks,
    show.show,
    inspect.runs,
    inspect.refused,
    runs.retry,
    sends.resend,
    runs.discard,
    runs.backfill,
    runs.pause,
    runs.resume,
    runs.retire,
    maintenance.export,
    maintenance.backup,
    maintenance.check,
    maintenance.prune,
    maintenance.erase,
    maintenance.migrate,
    agents.push_config,
    agents.agents,
    agents.send,
    sends.reply,
    sends.cancel,
    agents.track,
    results.watch,
    batches.results,
    agents.reconcile,
    init.init,
):
    receiver.add_command(_command)


def main() -> None:
    try:
        run_to_exit(receiver)
    finally:
        tracing.flush()
