"""Start the agent in a temporary folder, and run the three examples against it."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

import httpx

HERE = Path(__file__).resolve().parent


@contextmanager
def python(*arguments: object, **options: object) -> Iterator[subprocess.Popen[str]]:
    """A Python process. Its log is shown only if something fails."""
    command = [sys.executable, *map(str, arguments)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, text=True, stderr=log, **options) as process,
    ):
        try:
            yield process
        except (Exception, SystemExit):
            log.seek(0)
            sys.stderr.write(log.read())
            raise
        finally:
            process.terminate()


def run_script(name: str, *arguments: object) -> None:
    print(f"\n== {name}", flush=True)
    with python(HERE / name, *arguments) as script:
        if script.wait():
            sys.exit(f"{name} failed.")


def visit_shop() -> None:
    """Act as a customer who clicks twice, watches the progress and answers the question."""
    print("\n== shop.py", flush=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--app-dir", HERE, "--port", port, "--workers", 2, "--log-level", "warning"]
    order = f"http://127.0.0.1:{port}/orders/1042"
    with (
        python("-m", "uvicorn", "shop:web", *options),
        httpx.Client(transport=httpx.HTTPTransport(retries=8), timeout=60) as browser,
    ):
        first, again = (browser.post(f"{order}/refund").json()["task"] for _ in range(2))
        with browser.stream("GET", f"{order}/progress") as events:
            for line in events.iter_lines():
                update = json.loads(line.removeprefix("data:")) if line.startswith("data:") else {}
                if "state" in update:
                    print(f"agent: {update['text'] or update['state']}", flush=True)
                if update.get("state") == "input-required":
                    answer = {"question": update["id"], "text": "The parcel never arrived."}
                    print(f"user:  {answer['text']}")
                    browser.post(f"{order}/answer", json=answer).raise_for_status()
        give_up_at = time.monotonic() + 60
        while not (cents := browser.get(order).json()["refunded"]):
            if time.monotonic() > give_up_at:
                sys.exit("The refund was not booked.")
            time.sleep(0.1)
    print(f"The first click started task  {first}")
    print(f"The second click returned     {again}")
    print(f"Cents refunded on the order   {cents}")


def main() -> None:
    for name in [name for name in os.environ if name.startswith("RECEIVER_")]:
        del os.environ[name]  # these would win over the example's receiver.toml
    os.environ["NO_PROXY"] = os.environ["no_proxy"] = "127.0.0.1"
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        python(HERE / "agent.py", 0, stdout=subprocess.PIPE) as agent,
    ):
        if not (url := agent.stdout.readline().strip()):
            sys.exit("The agent did not start. It needs a2a-sdk, which `make example` installs.")
        Path("receiver.toml").write_text(f'[sources.default]\nagent = "{url}"\n')
        run_script("ask.py")
        visit_shop()
        run_script("orchestrator.py", 5)


if __name__ == "__main__":
    main()
