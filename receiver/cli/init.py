"""`receiver init`."""

from collections.abc import Iterator
from pathlib import Path

import click

from receiver.cli import output, process
from receiver.cli.target import JSON_OPTION

_STARTER = Path(__file__).with_name("starter")


@process.receiver.command(params=[JSON_OPTION])
@click.argument("folder", default=".", type=click.Path(file_okay=False, path_type=Path))
def init(folder: Path, as_json: bool) -> None:
    """Write a starter handlers/, receiver.toml and samples/. Nothing is overwritten."""
    written, kept = [], []
    for name, original in _starter_files():
        path = folder / name
        if name.parts[0] == "handlers" and (folder / "handlers.py").exists():
            kept.append(str(folder / "handlers.py"))  # which the package would hide
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("xb") as file:
                file.write(original.read_bytes())
            written.append(str(path))
        except FileExistsError:
            kept.append(str(path))
    if as_json:
        output.print_json({"written": written, "kept": kept})
        return
    for verb, paths in (("wrote", written), ("kept ", kept)):
        for each in paths:
            print(f"{verb}  {each}")
    program = process.program()
    place = "" if folder == Path() else f", in {folder}"
    print(f"\nNext{place}: `{program} replay samples`, then `{program} serve`.")


def _starter_files() -> Iterator[tuple[Path, Path]]:
    yield Path("receiver.toml"), _STARTER / "receiver.toml"
    # Building the wheel copies the project's own handlers/ and samples/ in beside that file.
    root = _STARTER if (_STARTER / "handlers").is_dir() else _STARTER.parents[2]
    for pattern in ("handlers/*.py", "samples/*"):
        for path in sorted(root.glob(pattern)):
            yield path.relative_to(root), path
