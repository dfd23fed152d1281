"""The shop's handlers: answer the billing agent's question, and record what it grants."""

from receiver import Receiver, Run, StatusUpdate, Task

app = Receiver(schema="CREATE TABLE IF NOT EXISTS refunds (order_ref TEXT, cents INTEGER)")


@app.on_status("input-required")
async def give_reason(update: StatusUpdate, run: Run) -> None:
    print(f"agent: {update.text}", flush=True)
    reason = "The parcel never arrived."
    if await run.reply(reason):
        print(f"shop:  {reason}", flush=True)


@app.on_status("completed")
def record_refund(task: Task, run: Run) -> None:
    cents = int(task.artifacts[0].parts[0].data["cents"])
    print(f"agent: completed, with a refund of {cents} cents", flush=True)
    run.write_on_success("INSERT INTO refunds VALUES (?, ?)", (task.ref, cents))
