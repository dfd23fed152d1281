"""The agents: which packages each needs, and how to install and run it."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from tests.ports import free_port
from tests.support import ROOT, eventually

SCRIPTS = Path(__file__).parent / "agents"
ENVIRONMENTS = Path(os.environ.get("INTEROP_ENVS", ROOT / ".venv-interop")).resolve()

SDK = "a2a-sdk[http-server]==1.4.1"
PACKAGES = {
    "adk": ["google-adk[a2a]==2.17.1", "a2a-sdk==1.4.1"],
    "fasta2a": ["fasta2a==2.1.1", "pydantic-ai-slim==2.82.0"],
    "strands": ["strands-agents[a2a]==1.70.0", "a2a-sdk==0.3.26"],
    "microsoft": ["agent-framework-a2a==1.0.0b261112", "agent-framework-core==1.26.0", SDK],
    "ag2": ["ag2[a2a]==1.2.1", SDK],
    "rest": [SDK],
}


@dataclass(frozen=True)
class Agent:
    title: str
    framework: str
    asks: bool = False  # whether it answers "ask" with a question
    refuses_text_replies: bool = False
    omits_failures: bool = False  # whether it pushes everything but a crash of its executor
    variables: dict[str, str] = field(default_factory=dict)


_PUSH = {"PUSH": "1"}
AGENTS = {
    "adk": Agent("Google ADK 2.17", "adk", asks=True),
    "fasta2a": Agent("fasta2a 2.1", "fasta2a"),
    "strands": Agent("Strands 1.70", "strands", asks=True, refuses_text_replies=True),
    "microsoft": Agent("Microsoft Agent Framework 1.26", "microsoft"),
    "microsoft-whole": Agent("Microsoft without `stream`", "microsoft", variables={"STREAM": "0"}),
    "microsoft-push": Agent("Microsoft with a push sender", "microsoft", variables=_PUSH),
    "ag2": Agent("AG2 1.2", "ag2"),
    "ag2-push": Agent("AG2 with a push sender", "ag2", variables=_PUSH),
    "rest": Agent("Python SDK 1.4, HTTP+JSON only", "rest", omits_failures=True),
}


def install(framework):
    """The Python of the framework's own environment. Their pins of the SDK conflict."""
    folder, packages = ENVIRONMENTS / framework, [*PACKAGES[framework], "uvicorn"]
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    if not installed.exists() or installed.read_text().split() != packages:
        print(f"Installing {' '.join(packages)}", file=sys.stderr)
        uv = _installer()
        _run(uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable, folder)
        _run(uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", python, *packages)
        installed.write_text("\n".join(packages))
    return python


def _installer():
    """uv, since pip takes minutes over these frameworks."""
    programs = ENVIRONMENTS / "uv" / "bin"
    if not (programs / "uv").exists():
        _run(sys.executable, "-m", "venv", programs.parent)
        _run(programs / "python", "-m", "pip", "install", "--quiet", "uv")
    return programs / "uv"


def _run(*command):
    subprocess.run(["nice", *command], check=True, stdout=sys.stderr)


@contextmanager
def running(agent, folder):
    """Run the agent on loopback, and yield its URL.

    It gets no variable of ours, so no credential, and offline.env turns off its framework's
    telemetry and its calls to cloud metadata addresses.
    """
    python, port, log = install(agent.framework), free_port(), folder / "agent.log"
    offline = dict(line.split("=", 1) for line in (SCRIPTS / "offline.env").read_text().split())
    with log.open("wb") as output:
        process = subprocess.Popen(
            [python, SCRIPTS / f"{agent.framework}_agent.py", str(port)],
            cwd=folder,
            env={"HOME": str(folder)} | offline | agent.variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )

    def listens():
        assert process.poll() is None, f"the agent did not start:\n{log.read_text()}"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        eventually(listens, timeout=180)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()
