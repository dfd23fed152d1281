"""Test handlers against the real intake and dispatcher, without a server or an agent."""

from receiver.testing.agent import AgentCall
from receiver.testing.harness import Harness
from receiver.testing.payloads import artifact_update, message, status_update, task_snapshot

__all__ = ["AgentCall", "Harness", "artifact_update", "message", "status_update", "task_snapshot"]
