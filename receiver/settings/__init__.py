"""Settings, from flags, variables, `Receiver(...)` arguments and receiver.toml."""

from receiver.settings.loading import load_settings
from receiver.settings.model import DEFAULT_SOURCE, Forward, Jwt, OAuth, Settings, Source
from receiver.settings.token_file import has_generated_token, source_tokens, token_path

__all__ = [
    "DEFAULT_SOURCE",
    "Forward",
    "Jwt",
    "OAuth",
    "Settings",
    "Source",
    "has_generated_token",
    "load_settings",
    "source_tokens",
    "token_path",
]
