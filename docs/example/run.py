"""Start the agent and the sidecar in a temporary folder, and ask twice for one refund."""

import asyncio
import os
import socket
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, closing, contextmanager, suppress
from pathlib import Path

import httpx
import structlog
from refunds import app

HERE = Path(__file__).resolve().parent
REQUEST = "Please refund order 1042."


@contextmanager
def python(*arguments: str, **options: object) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen([sys.executable, *arguments], text=True, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def refunds() -> list[tuple[str, int]]:
    with closing(sqlite3.connect("file:receiver.db?mode=ro", uri=True)) as ledger:
        return ledger.execute("SELECT order_ref, cents FROM refunds").fetchall()


async def wait_until_ready(port: int) -> None:
    async with httpx.AsyncClient(trust_env=False) as http:
        while True:
            with suppress(httpx.ConnectError):
                if (await http.get(f"http://127.0.0.1:{port}/readyz")).is_success:
                    return
            await asyncio.sleep(0.05)


async def shop(port: int) -> None:
    async with asyncio.timeout(60):
        await wait_until_ready(port)
        async with app.running(dispatch=False):  # the handlers run in the sidecar
            first = await app.send(REQUEST, key="refund-1042", ref="order-1042")
            while not refunds():
                await asyncio.sleep(0.05)
            again = await app.send(REQUEST, key="refund-1042", ref="order-1042")
            task = await app.get_task(first.task_id)
    for message in task.history:
        print(f"{message.role + ':':6} {message.text}")
    print(f"agent: {task.state}, with {task.artifacts[0].parts[0].data}")
    print(f"\nThe send started task  {first.task_id}")
    print(f"Repeating it returned  {again.task_id}")
    print(f"Rows in table refunds  {refunds()}")


def main() -> None:
    for name in [name for name in os.environ if name.startswith("RECEIVER_")]:
        del os.environ[name]  # these would win over the example's receiver.toml
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
    os.environ["PYTHONPATH"] = str(HERE)
    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger("warning"))
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        python(str(HERE / "agent.py"), stdout=subprocess.PIPE) as agent,
    ):
        url, port = agent.stdout.readline().strip(), free_port()
        if not url:
            sys.exit("The agent did not start. It needs a2a-sdk, which `make example` installs.")
        Path("receiver.toml").write_text(
            f'port = {port}\nadmin_port = 0\nlog_level = "warning"\n\n'
            f'[sources.default]\nagent = "{url}"\n'
        )
        with python("-m", "receiver", "serve", "--app", "refunds:app", stdout=subprocess.DEVNULL):
            asyncio.run(shop(port))


if __name__ == "__main__":
    main()
