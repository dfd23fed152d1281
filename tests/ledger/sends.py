"""Sends that are put into a ledger without an agent."""

from receiver.ledger.sends.model import NewSend, send_key
from receiver.protocol.jsontext import dumps


def a_send(name, text, **labels):
    request = dumps({"message": {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": text}]}})
    key = send_key("default", name)
    return NewSend(
        key=key, name=name, source="default", content="digest", request=request, **labels
    )
