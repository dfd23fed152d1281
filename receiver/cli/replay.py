"""`receiver replay`."""

import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing, closing, contextmanager, nullcontext, redirect_stdout
from pathlib import Path

import click

from receiver import logs
from receiver.cli import output
from receiver.cli.narration import Narrator
from receiver.cli.process import fail_if
from receiver.cli.target import Target, command
from receiver.errors import ReceiverError
from receiver.replay import feed as feeding
from receiver.replay.files import STANDARD_INPUT, FileEntry, find_files, read_paths

_LONG_INPUT = 200_000  # bytes: about 500 deliveries


@command()
@click.argument(
    "paths", nargs=-1, required=True, type=click.Path(exists=True, allow_dash=True, path_type=Path)
)
@click.option("--to", "url", metavar="URL", help="Push to a running sidecar instead.")
@click.option("--source", metavar="NAME", help="The source of every entry.  [default: its own]")
@click.option("--quiet", "-q", is_flag=True, help="Print only problems and the summary.")
async def replay(
    target: Target, paths: tuple[Path, ...], url: str | None, source: str | None, quiet: bool
) -> None:
    """Feed saved payloads through the intake, and run what is due.

    PATHS are files, folders, or - for standard input. A file is one JSON body, an array of them,
    JSON Lines, a saved event stream or a log, also gzipped. Replaying it again adds nothing.
    """
    if source is not None:
        target.settings.source(source)
    if quiet and target.settings.log_level != "error":
        logs.configure("warning")
    files = find_files(paths, _mention_skipped)
    narrator = Narrator(target.settings, quiet=quiet or target.as_json)
    # What handlers print must not spoil the JSON.
    with (
        redirect_stdout(sys.stderr) if target.as_json else nullcontext(),
        _progress(files) as on_read,
    ):
        entries = read_paths(files, on_read)
        try:
            with closing(narrator):
                if url is None:
                    await _feed(target, entries, source, narrator)
                else:
                    await _push(target, entries, source, url, narrator)
        except BrokenPipeError:
            raise ReceiverError(
                "the replay stopped early, because its output was closed. Replay again to finish"
            ) from None
    fates = narrator.fates
    accepted, duplicates, refused = fates["accepted"], fates["duplicate"], fates["refused"]
    target.report(
        {
            "deliveries": fates.total(),
            "accepted": accepted,
            "duplicates": duplicates,
            "refused": refused,
        },
        f"{output.count(fates.total(), 'delivery', 'deliveries')}: {accepted:,} accepted, "
        f"{output.count(duplicates, 'duplicate')}, {refused:,} refused.",
        *([narrator.about_runs()] if url is None else []),
    )
    fail_if(narrator.fates["refused"] or narrator.gave_up)


async def _feed(
    target: Target, entries: Iterable[FileEntry], source: str | None, narrator: Narrator
) -> None:
    target.require_handlers()
    async with (
        target.open(create=True, dispatch=True) as components,
        narrator.running_handlers(components),
        aclosing(
            feeding.replay(components.settings, components.intake, entries, source=source)
        ) as receipts,
    ):
        async for entry, receipt in receipts:
            narrator.recorded(entry.place, receipt)


async def _push(
    target: Target, entries: Iterable[FileEntry], source: str | None, url: str, narrator: Narrator
) -> None:
    from receiver.cli.pushing import Pusher

    async with (
        aclosing(Pusher(url, target.settings, source)) as pusher,
        aclosing(feeding.batches(entries)) as batches,
    ):
        async for batch in batches:
            for entry in batch:
                narrator.delivered(entry.place, *await pusher.push(entry))


def _mention_skipped(file: Path) -> None:
    if file.suffix.lower() != ".md":
        output.note(f"Skipped {output.printable(str(file))} for its extension. Name it to read it.")


@contextmanager
def _progress(files: list[Path]) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, for long input. It yields the function that moves it."""
    total = sum(map(_size, files))
    if total < _LONG_INPUT or not sys.stderr.isatty():
        yield lambda size: None
        return

    from rich.console import Console
    from rich.progress import Progress

    console = Console(file=sys.stderr, soft_wrap=True)
    with Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as progress:
        bar = progress.add_task("Replaying", total=total)
        yield lambda size: progress.advance(bar, size)


def _size(file: Path) -> int:
    try:
        found = os.stat(0 if file == STANDARD_INPUT else file)
    except OSError:
        return 0  # reported when it is read
    return found.st_size if stat.S_ISREG(found.st_mode) else 0
