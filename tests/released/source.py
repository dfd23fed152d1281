"""The source of the released versions, taken from this repository's history."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]  # not from tests.support: the benchmark runs without pytest
COMMITS = {"0.1": "1798096", "0.2": "6d993e16e4278fe054191ae1ecc366f2a36a984d"}
COMMIT = COMMITS["0.1"]  # which the benchmark compares with


def export(folder, *paths, commit=COMMIT):
    """Write `paths` into `folder` as they were in a released commit."""
    archive = subprocess.run(["git", "archive", commit, *paths], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise SystemExit(
            f"Commit {commit} is needed, so run this in a full clone: {archive.stderr.decode()}"
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
