"""docs/examples/agent.py as a process."""

import subprocess
import sys

from tests.support import ROOT, eventually

EXAMPLES = ROOT / "docs" / "examples"


class ExampleAgent:
    def __init__(self, folder):
        self._output = folder / "agent.out"
        self._forgotten = 1  # the line with the URL
        with self._output.open("w") as output, (folder / "agent.log").open("w") as log:
            command = [sys.executable, EXAMPLES / "agent.py", "0"]
            self._process = subprocess.Popen(command, stdout=output, stderr=log)

    def __enter__(self):
        try:
            self.url = eventually(self._lines, timeout=60)[0]
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with self._process:
            self._process.kill()

    @property
    def started(self):
        """The ids of the tasks that it has started during this test."""
        return [line.split()[1] for line in self._lines()[self._forgotten :]]

    def forget_started(self):
        self._forgotten = len(self._lines())

    def _lines(self):
        return self._output.read_text().split("\n")[:-1]
