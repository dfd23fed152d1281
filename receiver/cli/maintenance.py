"""The commands that check, copy, move and trim the ledger."""

import asyncio
import shutil
from pathlib import Path

import click
from msgspec.structs import asdict, replace

from receiver.cli import output
from receiver.cli.filters import check_filters, filter_option, source_filter
from receiver.cli.process import fail_if
from receiver.cli.target import Target, command
from receiver.db.database import LEDGER
from receiver.db.sqlite_upkeep import back_up
from receiver.errors import LedgerDamaged, SetupError
from receiver.intake import spool_file
from receiver.settings import Settings, token_path
from receiver.settings.values import is_postgres


@command(json=False)
@source_filter
async def export(target: Target, source: str | None) -> None:
    """Print the kept updates as JSON Lines that `replay` reads. No credential is among them."""
    async with target.open() as components:
        await check_filters(components, source=source)
        async for recording in components.ledger.export.recordings(source=source):
            output.print_json(recording)


@command()
@click.argument("path", type=click.Path(dir_okay=False, path_type=Path))
async def backup(target: Target, path: Path) -> None:
    """Write a compact copy of a SQLite ledger, of any format, unless it is damaged."""
    if is_postgres(target.settings.ledger):
        raise SetupError(
            f"back up a PostgreSQL ledger with: pg_dump --schema={LEDGER.name} --format=custom "
            f"--file={path} URL (leave out --schema to include the tables of write_on_success)"
        )
    await asyncio.to_thread(back_up, Path(target.settings.ledger), path)
    size = path.stat().st_size
    target.report({"path": str(path), "bytes": size}, f"Wrote {path}, {size:,} bytes.")


@command()
async def prune(target: Target) -> None:
    """Delete now what is older than keep_payloads and keep_keys."""
    async with target.open() as components:
        pruned = await components.ledger.retention.prune(components.settings)
    payloads, tasks = output.count(pruned.payloads, "task"), output.count(pruned.tasks, "task")
    target.report(pruned, f"Deleted the payloads of {payloads}, and all that was left of {tasks}.")


@command()
@filter_option("--task", "task_id", metavar="ID", help="Erase this task.")
@filter_option("--ref", metavar="REF", help="Erase every task with this reference.")
@source_filter
async def erase(target: Target, task_id: str | None, ref: str | None, source: str | None) -> None:
    """Remove tasks' content, reference, errors and refused bodies, for good.

    Their digests stay, so a redelivery is still a duplicate. A SQLite file is rewritten, and
    pushes wait in the spool meanwhile. It exits with 1 if nothing matches.
    """
    if (task_id is None) == (ref is None):
        raise click.UsageError("Give either --task or --ref.")
    async with target.open() as components:
        await check_filters(components, source=source)
        erased = await components.ledger.eraser.erase(
            task_id, source=source, ref=ref, record_spooled=components.intake.record_spooled
        )
    is_found = erased.tasks or erased.sends or erased.refused
    if target.as_json:
        output.print_json(asdict(erased))
    elif is_found:
        bodies = output.count(erased.refused, "refused body", "refused bodies")
        print(f"Erased {output.count(erased.tasks, 'task')} and {bodies}.")
        if erased.sends:
            print(f"Erased {output.count(erased.sends, 'send')}, and gave up those not yet sent.")
        if erased.unfinished_runs:
            print(f"Dropped {output.count(erased.unfinished_runs, 'unfinished run')}.")
        print("Copies may remain in:", *erased.out_of_reach, sep="\n  - ")
    if not is_found:
        wanted = f"the id {task_id!r}" if ref is None else f"the ref {ref!r}"
        output.note(f"No task has {wanted}. It may have been erased or pruned already.")
    fail_if(not is_found)


@command()
async def check(target: Target) -> None:
    """Read the whole ledger, and exit with 1 if it is damaged. The sidecar can go on running."""
    try:
        async with target.open() as components:
            problems = await components.ledger.integrity.check()
    except LedgerDamaged as error:
        problems = [str(error)]
    name = output.ledger_name(target.settings.ledger)
    if target.as_json:
        output.print_json({"ok": not problems, "problems": problems})
    elif problems:
        print(f"{name} is damaged:", *map(output.printable, problems), sep="\n  ")
        print("Keep a copy of it as it is, and restore a backup.")
    else:
        print(f"No damage found in {name}.")
    fail_if(problems)


@command()
@click.option("--to", "url", required=True, metavar="URL", help="A postgresql:// URL.")
async def migrate(target: Target, url: str) -> None:
    """Copy a SQLite ledger whole into an empty PostgreSQL one. Stop the sidecar first."""
    ledger = target.settings.ledger
    if "://" in ledger:
        raise SetupError("migrate reads a SQLite ledger. Name its file with --ledger")
    if not is_postgres(url):
        raise SetupError("--to must be a postgresql:// URL")
    if spool_file.has_entries(spool := str(target.settings.spool_path)):
        raise SetupError(
            f"pushes wait in {spool}, and would be left behind. Run `receiver serve` until "
            "`receiver status` shows none, and then migrate"
        )

    from receiver.db.copy_to_postgres import migrate as copy

    copied = await copy(Path(ledger), url)
    _carry_token(target.settings, url)
    if target.as_json:
        output.print_json(copied)
    else:
        output.print_table(("Table", "Rows"), copied.items())
        print(f"\nCopied to {output.ledger_name(url)}. Set `ledger` to that URL to use it.")


def _carry_token(settings: Settings, url: str) -> None:
    """Agents hold the generated token, and each kind of ledger looks for it in its own place."""
    old, new = token_path(settings), token_path(replace(settings, ledger=url))
    if not old.exists():
        return
    if not new.exists():
        new.touch(mode=0o600)
        shutil.copyfile(old, new)
        output.note(f"Copied the generated token to {new}.")
    elif new.read_bytes() != old.read_bytes():
        output.note(f"Warning: {new} differs from {old}. Agents that hold the latter will get 401.")
