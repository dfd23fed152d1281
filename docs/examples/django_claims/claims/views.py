from django.db import connection, transaction
from django.http import JsonResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import path

from claims.handlers import app
from claims.models import Claim
from receiver import Part


@transaction.atomic
def upload(request):
    ref = str(Claim.objects.create().id)
    content = ["Please refund this receipt", Part.from_file(request.FILES["receipt"])]
    app.sync.enqueue(content, key=ref, ref=ref, topic="claim", connection=connection)
    return redirect(show, ref)


def show(request, id):
    claim = get_object_or_404(Claim, id=id)
    if answer := request.POST.get("answer"):
        app.sync.reply(claim.task_id, answer, key=claim.question_id, question=claim.question_id)
    return JsonResponse({"question": claim.question, "cents": claim.cents})


urlpatterns = [path("claims", upload), path("claims/<uuid:id>", show)]
