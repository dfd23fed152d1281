"""What must hold for each agent, checked through the command line and the handlers' notes."""

import json
import time

from tests.support import eventually

LIMIT = 2.0  # seconds from the end of the agent's work to the start of the handler
RECONCILE_AFTER = 60  # the default silence after which an agent that pushes is asked
SEND_WAIT = 10  # the default time for which a send looks for the task of a lost answer
TIMEOUT = 90
SETTLE = 1.0  # how long a second run of a handler is given to show itself


class Checks:
    """Each check returns its cell of the table, or raises AssertionError."""

    def __init__(self, agent, sidecar):
        self.agent, self.sidecar = agent, sidecar

    def answer(self):
        task_id = self._send("hello", "k")
        cell = self._ending(task_id, "completed", "echo: hello")
        assert self._send("hello", "k") == task_id, "the same key gave another task"
        self._require_one_start("hello")
        return cell

    def failure(self):
        task_id = self._send("fail", "failing")
        if self.agent.omits_failures:
            return self._ending(task_id, "failed", limit=RECONCILE_AFTER + LIMIT) + ", not pushed"
        return self._ending(task_id, "failed")

    def question(self):
        if not self.agent.asks:
            return ""
        cell = self._ending(self._send("ask", "asking"), "completed", "echo: blue")
        if self.agent.refuses_text_replies:
            self._require_a_refused_reply_to_fail_its_run()
        return cell

    def crash(self):
        """The sidecar is killed during the work, which ends after its restart.

        With an agent that blocks, that loses the answer to the send, so the task must be found.
        """
        self._send("slow", "crashing", *["--queue"] * self.agent.blocks)
        self._wait_for("the work to begin", lambda: self._work("began", "slow"))
        time.sleep(SETTLE)
        self.sidecar.kill()
        self.sidecar.start()
        time.sleep(SETTLE)
        (self.sidecar.folder / "finish").touch()
        task_id = self._send("slow", "crashing")
        limit = SEND_WAIT if self.agent.blocks else LIMIT
        cell = self._ending(task_id, "completed", "echo: slow", limit=limit)
        self._require_one_start("slow")
        return cell + ", answer lost" * self.agent.blocks

    def connection(self):
        """The protocol in which the receiver calls the agent, and how its updates come."""
        [found] = self.sidecar.json("agents")
        return f"{found['binding']} {found['version']}, {found['updates']}"

    def _require_a_refused_reply_to_fail_its_run(self):
        task_id = self._send("ask", "asking again", "--ref", "reply in text")

        def settled():
            runs = self.sidecar.json("runs", "--task", task_id, "--handler", "answer")
            return [run for run in runs if run["state"] in ("succeeded", "failed", "rejected")]

        [run] = self._wait_for("the refused reply's run to end", settled)
        assert run["state"] != "succeeded", "the agent refused the reply, yet its run succeeded"

    def _send(self, text, key, *options):
        return self.sidecar.json("send", text, "--key", key, *options)["task_id"]

    def _ending(self, task_id, state, text=None, limit=LIMIT):
        def endings():
            return [note for note in self._notes("endings.jsonl") if note["task"] == task_id]

        self._wait_for(f"the `{state}` handler", endings)
        time.sleep(SETTLE)
        assert len(endings()) == 1, f"the handler ran more than once: {endings()}"
        [ending] = endings()
        assert ending["state"] == state, f"the task ended as {ending['state']}: {ending['text']!r}"
        # Strands ends each answer with a newline.
        assert text in (None, ending["text"].removesuffix("\n")), f"task.text is {ending['text']!r}"
        delay = ending["at"] - self._work("ended")[-1]["at"]
        assert delay <= limit, f"the handler began {delay:.2f} s after the work had ended"
        return f"{delay:.2f} s"

    def _require_one_start(self, text):
        starts = len(self._work("began", text))
        assert starts == 1, f"the agent began its work {starts} times"

    def _work(self, event, text=None):
        notes = self._notes("work.jsonl")
        return [note for note in notes if note["event"] == event and text in (None, note["text"])]

    def _notes(self, name):
        return [json.loads(line) for line in self.sidecar.lines(name)]

    def _wait_for(self, what, condition):
        try:
            return eventually(condition, TIMEOUT)
        except AssertionError:
            raise AssertionError(f"waited {TIMEOUT} s for {what}") from None
