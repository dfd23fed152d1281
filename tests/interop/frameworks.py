"""The agents: which packages each needs, and how to install and run it."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from tests.ports import free_port, is_listening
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
    "langgraph": [
        "langgraph-cli[inmem]==0.4.40",
        "langgraph-api==0.16.7",
        "langgraph==1.3.6",
        "langchain-core==1.9.8",
    ],
    "old_sdk": ["a2a-sdk[http-server]==0.3.26"],
    "js": ["@a2a-js/sdk@1.3.0", "express@5.3.0"],
}


@dataclass(frozen=True)
class Agent:
    title: str
    framework: str
    asks: bool = False  # whether it answers "ask" with a question
    refuses_text_replies: bool = False
    omits_failures: bool = False  # whether it pushes everything but a crash of its executor
    blocks: bool = False  # whether it answers a send only when the work is done
    is_guarded: bool = False  # whether it runs inside the guard's middleware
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
    "langgraph": Agent("LangGraph API 0.16", "langgraph", asks=True, blocks=True),
    "js": Agent("JavaScript SDK 1.3", "js", asks=True),
    "js-push": Agent("JavaScript SDK with push", "js", asks=True, variables=_PUSH),
}


def install(framework, is_guarded):
    """The command that starts its agent. Each has its own environment, as their pins conflict."""
    folder, packages = ENVIRONMENTS / framework, PACKAGES[framework]
    scripts = [SCRIPTS / f"{framework}_agent.py"]
    if is_guarded:
        folder, packages = ENVIRONMENTS / f"{framework}-guarded", [*packages, f"--editable={ROOT}"]
        scripts.insert(0, SCRIPTS / "guarded.py")
    python, installed = folder / "bin" / "python", folder / "installed.txt"
    if framework == "js":
        command = [shutil.which("node") or "node", SCRIPTS / "js_agent.cjs"]
    else:
        command, packages = [python, *scripts], [*packages, "uvicorn"]
    if not installed.exists() or installed.read_text().split() != packages:
        print(f"Installing {' '.join(packages)}", file=sys.stderr)
        if framework == "js":
            _run("npm", "install", "--silent", "--ignore-scripts", "--prefix", folder, *packages)
        else:
            uv, options = _installer(), ("--quiet", "--python")
            _run(uv, "venv", "--allow-existing", *options, sys.executable, folder)
            _run(uv, "pip", "install", "--compile-bytecode", *options, python, *packages)
        installed.write_text("\n".join(packages))
    return command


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
    command = install(agent.framework, agent.is_guarded)
    port, log = free_port(), folder / "agent.log"
    own = {"HOME": str(folder), "NODE_PATH": str(ENVIRONMENTS / "js" / "node_modules")}
    offline = dict(line.split("=", 1) for line in (SCRIPTS / "offline.env").read_text().split())
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*command, str(port)],
            cwd=folder,
            env=own | offline | agent.variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )

    def listens():
        assert process.poll() is None, f"the agent did not start:\n{log.read_text()}"
        return is_listening(port)

    try:
        eventually(listens, timeout=180)
        url = f"http://127.0.0.1:{port}"
        if agent.framework == "langgraph":  # each assistant is an agent with a URL of its own
            found = httpx.post(f"{url}/assistants/search", json={}, timeout=60, trust_env=False)
            url += f"/a2a/{found.json()[0]['assistant_id']}"
        yield url
    finally:
        process.kill()
        process.wait()
