"""The commands that concern agents."""

import io
import os
import sys
import uuid
from contextlib import closing, redirect_stdout
from functools import partial
from typing import TYPE_CHECKING, Literal

import click
from msgspec.structs import asdict, replace

from receiver.agents.sent import Sent
from receiver.batches import BatchOptions
from receiver.cli import output
from receiver.cli.batches import send_file
from receiver.cli.filters import read_with, source_filter
from receiver.cli.narration import Narrator
from receiver.cli.process import fail_if
from receiver.cli.results import watch_task
from receiver.cli.target import Target, json_option, with_target
from receiver.ledger.tasks.following import AgentStatus
from receiver.protocol.digest import digest
from receiver.settings import (
    DEFAULT_SOURCE,
    Settings,
    Source,
    has_generated_token,
    token_path,
    values,
)

if TYPE_CHECKING:
    from receiver.agents.checkup import Checkup


source_option = click.option(
    "--source", default=DEFAULT_SOURCE, show_default=True, metavar="NAME", help="The source."
)
ref_option = click.option("--ref", metavar="TEXT", help="What handlers see as task.ref.")
topic_option = click.option(
    "--topic", metavar="TEXT", help="What handlers see as task.topic, and may be limited to."
)
account_option = click.option(
    "--account", metavar="NAME", help="Whose credentials to use, through agent_credentials."
)
deadline_option = click.option(
    "--deadline",
    metavar="PERIOD",
    type=read_with(values.period),
    help="Run on_overdue handlers if the task has not ended by then, such as 90s or 2h.",
)
wait_option = click.option(
    "--wait",
    is_flag=True,
    help="Print progress, then the answer. Exits with 1 unless it completes.",
)


@click.command("push-config")
@click.option("--one-task", is_flag=True, help="Issue a token that is good for one task.")
@ref_option
@topic_option
@deadline_option
@click.option(
    "--protocol",
    type=click.Choice(["1.0", "0.3"]),
    help="Add `authentication`, in the spelling of this A2A version.",
)
@source_option
@with_target
async def push_config(
    target: Target,
    one_task: bool,
    ref: str | None,
    topic: str | None,
    deadline: float | None,
    protocol: Literal["1.0", "0.3"] | None,
    source: str,
) -> None:
    """Print the push config to give an agent: id, url and token."""
    for name, label in {"--ref": ref, "--topic": topic, "--deadline": deadline}.items():
        if label is not None and not one_task:
            raise click.UsageError(f"{name} needs --one-task.")
    settings = target.settings
    settings.source(source)
    async with target.open(create=True):
        config = await target.app.push_config(
            source=source,
            one_task=one_task,
            ref=ref,
            topic=topic,
            deadline=deadline,
            protocol=protocol,
        )
    output.print_json(config)
    # Agents do not retry, so a token that the sidecar refuses loses every push.
    if one_task:
        ledger = settings.ledger
        where = output.ledger_name(
            ledger if values.is_postgres(ledger) else os.path.abspath(ledger)
        )
        output.note(f"Only a sidecar on the ledger {where} accepts this token.")
    elif has_generated_token(settings, source):
        where = output.printable(os.path.abspath(token_path(settings)))
        output.note(
            f"This token is from {where}. If the sidecar has RECEIVER_TOKEN, set it here too."
        )


@click.command()
@click.argument("text", required=False)
@click.option(
    "--key", help="Names this send, so that repeating it sends nothing more. Optional with --wait."
)
@ref_option
@topic_option
@deadline_option
@click.option("--context-id", metavar="ID", help="Continue this conversation.")
@source_option
@click.option(
    "--agent",
    metavar="URL",
    type=read_with(values.url),
    help="Call this agent, which need not be in the settings.",
)
@account_option
@click.option("--queue", is_flag=True, help="Only store the send, for the sidecar to make.")
@click.option("--batch", metavar="NAME", help="Queue the prompts of --from as a batch.")
@click.option(
    "--from",
    "file",
    type=click.File("rb"),
    help="One prompt a line or, in a .jsonl file, objects with ref and content.",
)
@wait_option
@json_option
@with_target
async def send(
    target: Target,
    text: str | None,
    key: str | None,
    ref: str | None,
    topic: str | None,
    deadline: float | None,
    context_id: str | None,
    source: str,
    agent: str | None,
    account: str | None,
    queue: bool,
    batch: str | None,
    file: io.BufferedReader | None,
    wait: bool,
    as_json: bool,
) -> None:
    """Start a task on a source's agent, once for each key. Or send a file of prompts as a batch."""
    configured = target.settings
    configured.source(source)
    target.log_only_problems()
    if agent is not None:
        source, target.settings = _with_agent(configured, source, agent)
    is_configured = target.settings is configured
    if (queue or batch is not None) and not is_configured:
        raise click.UsageError("No sidecar could make these sends. Name the agent in the settings.")
    shared = BatchOptions(source=source, topic=topic, deadline=deadline, account=account)
    if batch is not None or file is not None:
        if batch is None or file is None or (text, key, ref, context_id) != (None,) * 4:
            raise click.UsageError(
                "A batch takes --batch and --from, and no TEXT, --key, --ref or --context-id."
            )
        return await send_file(target, batch, file, wait=wait, as_json=as_json, **shared)
    if text is None:
        raise click.UsageError("Missing argument 'TEXT'.")
    if key is None and not wait:
        raise click.UsageError("Missing option '--key'.")
    async with target.open(create=True) as components:
        agents = components.agents
        call = agents.enqueue if queue else partial(agents.send, may_push=is_configured)
        key = str(uuid.uuid4()) if key is None else key
        sent = await call(text, key=key, ref=ref, context_id=context_id, **shared)
        if wait:
            await watch_task(components.results, sent, as_json=as_json, stop_at_question=True)
            return
    _print_sent(sent, as_json)
    if not is_configured and sent.message is None:
        output.note("No sidecar knows this agent. Repeat the command with --wait for the answer.")


def _with_agent(settings: Settings, source: str, url: str) -> tuple[str, Settings]:
    """The source for `--agent`: the one that has this agent, or else a new one.

    A new one gets no credentials, and is named after the URL so that each agent has its own keys.
    """
    names = list(settings.sources) if source == DEFAULT_SOURCE else [source]
    for name in names:
        if (settings.sources[name].agent or "").rstrip("/") == url.rstrip("/"):
            return name, settings
    if source != DEFAULT_SOURCE:
        raise click.UsageError(
            f"--agent is not the agent of source {source}. Give only one of them."
        )
    name = f"agent-{digest(url.rstrip('/'))[:8]}"
    return name, replace(settings, sources=settings.sources | {name: Source(agent=url)})


@click.command()
@click.argument("task_id", metavar="TASK")
@ref_option
@topic_option
@deadline_option
@source_option
@account_option
@wait_option
@json_option
@with_target
async def track(
    target: Target,
    task_id: str,
    ref: str | None,
    topic: str | None,
    deadline: float | None,
    source: str,
    account: str | None,
    wait: bool,
    as_json: bool,
) -> None:
    """Adopt a task that was started elsewhere, running or ended."""
    target.settings.source(source)
    target.log_only_problems()
    async with target.open(create=True) as components:
        sent = await components.agents.track(
            task_id, source=source, ref=ref, topic=topic, deadline=deadline, account=account
        )
        if wait:
            await watch_task(components.results, sent, as_json=as_json, stop_at_question=True)
        else:
            _print_sent(sent, as_json)


def _print_sent(sent: Sent, as_json: bool) -> None:
    if as_json:
        output.print_json(asdict(sent) | {"message": sent.message and sent.message.to_dict()})
        return
    if sent.task_id is None and sent.message is None:
        print(f"Queued   {output.printable(sent.key or '')}")
    if sent.task_id is not None:
        print(f"Task     {output.printable(sent.task_id)}")
    if sent.context_id is not None:
        print(f"Context  {output.printable(sent.context_id)}")
    if sent.message is not None:
        print(f"Message  {output.printable(sent.message.text)}")


@click.command()
@source_filter
@click.option("--account", help="Call with this account's credentials.")
@json_option
@with_target
async def agents(target: Target, source: str | None, account: str | None, as_json: bool) -> None:
    """Show how each source's agent is reached, and what is wrong.

    It reads each card anew and starts no task. It exits with 1 if an agent cannot be reached.
    """
    async with target.open(create=True, upgrade=False) as components:
        earlier = {each.source: each for each in await components.ledger.following.agents()}
        checkups = await components.agents.check(source, account)
    if as_json:
        output.print_json(checkups)
    else:
        print("\n\n".join(_describe(each, earlier.get(each.source)) for each in checkups))
    fail_if(not all(each.reachable for each in checkups))


def _describe(checkup: "Checkup", earlier: AgentStatus | None) -> str:
    fields = [
        ("Source", checkup.source),
        ("Agent", checkup.name),
        ("Card", checkup.card),
        ("Endpoint", checkup.url),
        ("Protocol", checkup.binding and f"{checkup.binding}, A2A {checkup.version}"),
        ("Tenant", checkup.tenant),
        ("Updates", checkup.updates),
        *(("Note", note) for note in checkup.notes),
        ("Problem", checkup.error),
    ]
    if earlier and earlier.failing_since and earlier.last_error != checkup.error:
        since = output.moment(earlier.failing_since)
        fields.append(("Earlier", f"failing since {since}: {earlier.last_error}"))
    return "\n".join(f"{name:9} {output.printable(text)}" for name, text in fields if text)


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
