"""The commands that concern agents."""

import os
import sys
from contextlib import closing, redirect_stdout

import click
from msgspec.structs import asdict

from receiver.cli import output
from receiver.cli.filters import source_filter
from receiver.cli.narration import Narrator
from receiver.cli.process import fail_if
from receiver.cli.target import Target, always_json, json_option, with_target
from receiver.settings import DEFAULT_SOURCE, has_generated_token, token_path
from receiver.settings.values import is_postgres

source_option = click.option(
    "--source", default=DEFAULT_SOURCE, show_default=True, metavar="NAME", help="The source."
)
ref_option = click.option("--ref", metavar="TEXT", help="What handlers see as task.ref.")


@click.command("push-config")
@click.option("--one-task", is_flag=True, help="Issue a token that is good for one task.")
@ref_option
@source_option
@always_json
@with_target
async def push_config(target: Target, one_task: bool, ref: str | None, source: str) -> None:
    """Print the push config to give an agent: id, url and token."""
    if ref is not None and not one_task:
        raise click.UsageError("--ref needs --one-task.")
    settings = target.settings
    settings.source(source)
    async with target.open(create=True):
        output.print_json(await target.app.push_config(source=source, one_task=one_task, ref=ref))
    # Agents do not retry, so a token that the sidecar refuses loses every push.
    if one_task:
        ledger = settings.ledger
        where = output.ledger_name(ledger if is_postgres(ledger) else os.path.abspath(ledger))
        output.note(f"Only a sidecar on the ledger {where} accepts this token.")
    elif has_generated_token(settings, source):
        where = output.printable(os.path.abspath(token_path(settings)))
        output.note(
            f"This token is from {where}. If the sidecar has RECEIVER_TOKEN, set it here too."
        )


@click.command()
@click.argument("text")
@click.option("--key", required=True, help="Names this send. Repeating it sends nothing more.")
@ref_option
@click.option("--context-id", metavar="ID", help="Continue this conversation.")
@source_option
@json_option
@with_target
async def send(
    target: Target,
    text: str,
    key: str,
    ref: str | None,
    context_id: str | None,
    source: str,
    as_json: bool,
) -> None:
    """Start a task on a source's agent, once for each key."""
    target.settings.source(source)
    async with target.open(create=True):
        sent = await target.app.send(text, key=key, source=source, ref=ref, context_id=context_id)
    if as_json:
        output.print_json(asdict(sent) | {"message": sent.message and sent.message.to_dict()})
        return
    if sent.task_id is not None:
        print(f"Task     {output.printable(sent.task_id)}")
    if sent.context_id is not None:
        print(f"Context  {output.printable(sent.context_id)}")
    if sent.message is not None:
        print(f"Message  {output.printable(sent.message.text)}")


@click.command()
@source_filter
@json_option
@with_target
async def reconcile(target: Target, source: str | None, as_json: bool) -> None:
    """Ask agents for every unfinished task now. Then run what that makes due."""
    # An update that is recorded without its handlers would be a duplicate to them ever after.
    target.require_handlers()
    narrator = Narrator(target.settings, quiet=as_json)
    with redirect_stdout(sys.stderr if as_json else sys.stdout), closing(narrator):
        async with (
            target.open(create=True, dispatch=True) as components,
            narrator.running_handlers(components),
        ):
            found = await components.agents.reconcile_now(source)
    for error in found.errors:
        output.note(output.printable(error))
    if as_json:
        output.print_json(found)
    else:
        print(
            f"{output.count(found.tasks, 'unfinished task')}: "
            f"{output.count(found.updates, 'new update')}, {found.gone:,} gone, "
            f"{found.failed:,} without an answer."
        )
        print(narrator.about_runs())
    fail_if(found.failed or narrator.gave_up)
