import subprocess
import sys

from tests.support import ROOT, environment


def test_the_example_records_one_refund_against_the_order(tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "docs" / "example" / "run.py"],
        cwd=tmp_path,
        env=environment({"RECEIVER_LEDGER": tmp_path / "of-the-user.db"}),
        capture_output=True,
        text=True,
        timeout=120,
    )

    assert done.returncode == 0, done.stderr
    assert "agent: What is the reason for the refund?" in done.stdout
    started, repeated, rows = done.stdout.splitlines()[-3:]
    assert started.split()[-1] == repeated.split()[-1]
    assert rows.endswith("[('order-1042', 4200)]")
    assert not list(tmp_path.iterdir())
