"""Example handlers. `receiver serve` and `receiver replay` load `app` from here."""

from handlers.files import save_answer, save_artifact
from receiver import Receiver, Run, StatusUpdate, Task

app = Receiver()


@app.on_status("working", "input-required")
async def log_progress(update: StatusUpdate, run: Run) -> None:
    """Runs once for each distinct status: not for a redelivery, and not for a late one."""
    run.log.info("task.progress", state=update.state)


@app.on_status("completed")
def save_artifacts(task: Task, run: Run) -> None:
    """A plain function runs in a thread. `task` has streamed chunks already joined.

    After a crash this may run again, which is harmless: it writes the same files.
    """
    if task.text:  # the answer, whether the agent put it in artifacts or in a message
        run.log.info("answer.saved", path=str(save_answer(task, task.text)))
    for artifact in task.artifacts:
        for path in save_artifact(task, artifact):
            run.log.info("artifact.saved", path=str(path))


@app.on_status("failed", backoff=0)
async def page_on_call(run: Run) -> None:
    """Fails once on purpose, to show a retry. Without `backoff=0` the retry waits a second."""
    if run.attempt == 1:
        raise ConnectionError("the pager did not answer (this example always fails once)")
    # A real pager would be given run.key, which is the same on every attempt.
    run.log.info("on_call.paged", idempotency_key=run.key)
