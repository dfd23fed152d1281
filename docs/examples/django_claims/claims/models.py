import uuid

from django.db import models


class Claim(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    task_id = models.TextField(default="")
    question_id = models.TextField(default="")
    question = models.TextField(default="")
    cents = models.IntegerField(null=True)
