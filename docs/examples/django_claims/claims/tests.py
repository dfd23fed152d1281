from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import transaction
from django.test import TestCase

from claims.handlers import app
from receiver.testing import Harness, status_update


class ClaimTests(TestCase):
    def setUp(self):
        self.harness = self.enterContext(Harness(app))

    def upload(self):
        receipt = SimpleUploadedFile("receipt.txt", b"1 kettle, 42.00")
        return self.client.post("/claims", {"receipt": receipt}).url

    def test_a_person_answers_and_the_result_is_saved(self):
        page, harness = self.upload(), self.harness
        harness.sync.drain()
        [send] = harness.sent
        self.assertEqual(send.message.parts[1].raw, b"1 kettle, 42.00")

        harness.sync.push(status_update("input-required", "Why?", task_id=send.task_id))
        self.assertEqual(self.client.get(page).json()["question"], "Why?")
        self.client.post(page, {"answer": "It leaks"})
        self.assertEqual(harness.sent[1].text, "It leaks")

        result = [{"data": {"cents": 4200}}]
        harness.sync.push(status_update("completed", result, task_id=send.task_id))
        self.assertEqual(self.client.get(page).json(), {"question": "", "cents": 4200})

    def test_a_claim_that_is_rolled_back_is_not_sent(self):
        with transaction.atomic():
            self.upload()
            transaction.set_rollback(True)
        self.harness.sync.drain()
        self.assertEqual(self.harness.sent, [])
