"""Run each agent beside a sidecar that knows only its URL, and print a table in Markdown."""

import shutil
import subprocess
import sys
from pathlib import Path

import click

from tests.interop import guard
from tests.interop.checks import LIMIT, Checks
from tests.interop.frameworks import AGENTS, running
from tests.support import ROOT, Sidecar

HANDLERS = (Path(__file__).parent / "handlers.py").read_text()
COLUMNS = {
    "Answer": Checks.answer,
    "Failure": Checks.failure,
    "Question and reply": Checks.question,
    "After `kill -9`": Checks.crash,
    "Reached by": Checks.connection,
}
FAILED = "**failed**"


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*AGENTS, "guard"]))
@click.option(
    "--folder",
    default=ROOT / "build" / "interop",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Where each agent's logs and ledger are left.  [default: build/interop]",
)
def main(names, folder):
    """Check the named agents, the "guard", or all. Exit 1 means that a check failed.

    The frameworks are installed into .venv-interop, or into the folder that INTEROP_ENVS names.
    """
    names = names or [*AGENTS, "guard"]
    rows = [check_agent(AGENTS[name], folder / name) for name in names if name != "guard"]
    guarded = guard.check_guards(folder / "guard", FAILED) if "guard" in names else []
    if guarded:
        print_table(guard.HEADER, guarded)
    if rows:
        print_table(["Agent", *COLUMNS], rows)
        print_legend()
    sys.exit(any(FAILED in row for row in rows + guarded))


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(row)} |")
    print()


def print_legend():
    print(
        "Each time is from the end of the agent's work to the start of the handler, which ran "
        f"once. The limit is {LIMIT:g} s, but a failure that is not pushed waits for "
        "`reconcile_after`. An empty cell means that the agent asks no questions."
    )


def check_agent(agent, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    with running(agent, folder) as url:
        settings = f'[sources.default]\nagent = "{url}"\n'
        with Sidecar(folder, HANDLERS, toml=settings, env={"RECEIVER_TOKEN": None}) as sidecar:
            checks, cells = Checks(agent, sidecar), []
            for title, check in COLUMNS.items():
                try:
                    cells.append(check(checks))
                except (AssertionError, subprocess.TimeoutExpired) as error:
                    print(f"{agent.title}: {title}: {error} (see {folder})", file=sys.stderr)
                    cells.append(FAILED)
    row = [agent.title, *cells]
    print("  " + ", ".join(filter(None, row)), file=sys.stderr)
    return row


if __name__ == "__main__":
    main()
