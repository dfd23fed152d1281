"""The commands that concern agents."""

import io
import os
import sys
import uuid
from contextlib import closing, redirect_stdout
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Unpack

import click
from msgspec.structs import asdict, replace

from receiver.agents.calls import LabelOptions
from receiver.agents.sent import Sent
from receiver.cli import output
from receiver.cli.batches import send_file
from receiver.cli.filters import F, read_with, source_filter
from receiver.cli.narration import Narrator
from receiver.cli.process import fail_if
from receiver.cli.results import watch_task
from receiver.cli.target import Target, command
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
from receiver.wiring import Components

if TYPE_CHECKING:
    from receiver.agents.checkup import Checkup


source_option = click.option(
    "--source", default=DEFAULT_SOURCE, show_default=True, metavar="NAME", help="The source."
)
account_option = click.option(
    "--account", metavar="NAME", help="Whose credentials to use, through agent_credentials."
)
wait_option = click.option(
    "--wait",
    is_flag=True,
    help="Print progress, then the answer. Exits with 1 unless it completes.",
)


def label_options(function: F) -> F:
    ref = click.option("--ref", metavar="TEXT", help="What handlers see as task.ref.")
    topic = click.option(
        "--topic", metavar="TEXT", help="What handlers see as task.topic, and may be limited to."
    )
    deadline = click.option(
        "--deadline",
        metavar="PERIOD",
        type=read_with(values.period),
        help="Run on_overdue handlers if the task has not ended by then, such as 90s or 2h.",
    )
    return ref(topic(deadline(function)))


@command(json=False)
@click.option("--one-task", is_flag=True, help="Issue a token that is good for one task.")
@label_options
@click.option(
    "--protocol",
    type=click.Choice(["1.0", "0.3"]),
    help="Add `authentication`, in the spelling of this A2A version.",
)
@source_option
async def push_config(
    target: Target,
    one_task: bool,
    protocol: Literal["1.0", "0.3"] | None,
    source: str,
    **labels: Any,
) -> None:
    """Print the push config to give an agent: id, url and token."""
    for name, label in labels.items():
        if label is not None and not one_task:
            raise click.UsageError(f"--{name} needs --one-task.")
    settings = target.settings
    settings.source(source)
    async with target.open(create=True):
        config = await target.app.push_config(
            source=source, one_task=one_task, protocol=protocol, **labels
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


@command()
@click.argument("text", required=False)
@click.option(
    "--key", help="Names this send, so that repeating it sends nothing more. Optional with --wait."
)
@label_options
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
async def send(
    target: Target,
    text: str | None,
    key: str | None,
    ref: str | None,
    context_id: str | None,
    source: str,
    agent: str | None,
    queue: bool,
    batch: str | None,
    file: io.BufferedReader | None,
    wait: bool,
    **shared: Any,  # by the items of a batch: topic, deadline and account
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
    shared["source"] = source
    if batch is not None or file is not None:
        if batch is None or file is None or (text, key, ref, context_id) != (None,) * 4:
            raise click.UsageError(
                "A batch takes --batch and --from, and no TEXT, --key, --ref or --context-id."
            )
        return await send_file(target, batch, file, wait=wait, **shared)
    if text is None:
        raise click.UsageError("Missing argument 'TEXT'.")
    if key is None and not wait:
        raise click.UsageError("Missing option '--key'.")
    async with target.open(create=True) as components:
        agents = components.agents
        call = agents.enqueue if queue else partial(agents.send, may_push=is_configured)
        key = str(uuid.uuid4()) if key is None else key
        sent = await call(text, key=key, ref=ref, context_id=context_id, **shared)
        await _print_or_watch(target, components, sent, wait)
    if not (is_configured or wait) and sent.message is None:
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


@command()
@click.argument("task_id", metavar="TASK")
@label_options
@source_option
@account_option
@wait_option
async def track(target: Target, task_id: str, wait: bool, **labels: Unpack[LabelOptions]) -> None:
    """Adopt a task that was started elsewhere, running or ended."""
    target.settings.source(labels["source"])
    target.log_only_problems()
    async with target.open(create=True) as components:
        sent = await components.agents.track(task_id, **labels)
        await _print_or_watch(target, components, sent, wait)


async def _print_or_watch(target: Target, components: Components, sent: Sent, wait: bool) -> None:
    if wait:
        return await watch_task(target, components.results, sent, stop_at_question=True)
    facts = {
        "Queued": sent.key if sent.task_id is None and sent.message is None else None,
        "Task": sent.task_id,
        "Context": sent.context_id,
        "Message": sent.message.text if sent.message else None,
    }
    lines = [
        f"{name:9}{output.printable(text)}" for name, text in facts.items() if text is not None
    ]
    target.report(asdict(sent) | {"message": sent.message and sent.message.to_dict()}, *lines)


@command()
@source_filter
@account_option
async def agents(target: Target, source: str | None, account: str | None) -> None:
    """Show how each source's agent is reached, and what is wrong.

    It reads each card anew and starts no task. It exits with 1 if an agent cannot be reached.
    """
    async with target.open(create=True, upgrade=False) as components:
        earlier = {each.source: each for each in await components.ledger.following.agents()}
        checkups = await components.agents.check(source, account)
    target.report(
        checkups, "\n\n".join(_describe(each, earlier.get(each.source)) for each in checkups)
    )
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


@command()
@source_filter
async def reconcile(target: Target, source: str | None) -> None:
    """Ask agents for every unfinished task now. Then run what that makes due."""
    # An update that is recorded without its handlers would be a duplicate to them ever after.
    target.require_handlers()
    narrator = Narrator(target.settings, quiet=target.as_json)
    with redirect_stdout(sys.stderr if target.as_json else sys.stdout), closing(narrator):
        async with (
            target.open(create=True, dispatch=True) as components,
            narrator.running_handlers(components),
        ):
            found = await components.agents.reconcile_now(source)
    for error in found.errors:
        output.note(output.printable(error))
    target.report(
        found,
        f"{output.count(found.tasks, 'unfinished task')}: "
        f"{output.count(found.updates, 'new update')}, {found.gone:,} gone, "
        f"{found.failed:,} without an answer.",
        narrator.about_runs(),
    )
    fail_if(found.failed or narrator.gave_up)
