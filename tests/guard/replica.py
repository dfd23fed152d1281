"""`python -m tests.guard.replica PORT LEDGER` serves the middleware around the least of agents.

It prints each text that it is sent. It answers with a task, except to "silent".
"""

import asyncio
import json
import sys

import uvicorn

from receiver.guard import Guard, asgi


async def agent(scope, receive, send):
    call = json.loads((await receive())["body"])
    print(text := call["params"]["message"]["parts"][0]["text"], flush=True)
    if text == "silent":
        await asyncio.Future()
    task = {"id": "in the replica", "status": {"state": "TASK_STATE_WORKING"}}
    await asgi.respond(send, asgi.start_of(200), json.dumps({"result": {"task": task}}).encode())


if __name__ == "__main__":
    app = Guard(agent, ledger=sys.argv[2])
    uvicorn.run(app, port=int(sys.argv[1]), log_level="warning", lifespan="off", ws="none")
