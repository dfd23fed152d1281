"""Keeping credentials out of what a peer says back."""

from collections.abc import Iterable


def masked(text: str, credentials: Iterable[str]) -> str:
    for credential in credentials:
        # Of "Bearer abc", a peer would quote either the whole or the last word.
        for secret in credential.split()[-1:]:
            text = text.replace(secret, "***")
    return text
