"""The source of the released version, taken from this repository's history."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]  # not from tests.support: the benchmark runs without pytest
COMMIT = "1798096"


def export(folder, *paths):
    """Write `paths` into `folder` as they were in the released commit."""
    archive = subprocess.run(["git", "archive", COMMIT, *paths], cwd=ROOT, capture_output=True)
    if archive.returncode:
        raise SystemExit(
            f"Commit {COMMIT} is needed, so run this in a full clone: {archive.stderr.decode()}"
        )
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
