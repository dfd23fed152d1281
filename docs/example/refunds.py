"""The shop's handlers: answer the billing agent's question, and record what it grants."""

from receiver import Receiver, Run, Task

app = Receiver(schema="CREATE TABLE IF NOT EXISTS refunds (order_ref TEXT, cents INTEGER)")


@app.on_status("input-required")
async def give_reason(run: Run) -> None:
    await run.reply("The parcel never arrived.")


@app.on_status("completed")
def record_refund(task: Task, run: Run) -> None:
    cents = int(task.artifacts[0].parts[0].data["cents"])
    run.write_on_success("INSERT INTO refunds VALUES (?, ?)", (task.ref, cents))
