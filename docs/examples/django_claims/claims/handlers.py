from claims.models import Claim
from receiver import Receiver, Task

app = Receiver()


@app.on_status("input-required", topic="claim")
def show_question(task: Task) -> None:
    if question := task.question:
        claim = Claim.objects.filter(id=task.ref)
        claim.update(task_id=task.id, question_id=question.id, question=question.text)


@app.on_status("completed", topic="claim")
def save_result(task: Task) -> None:
    Claim.objects.filter(id=task.ref).update(question="", cents=task.data["cents"])
