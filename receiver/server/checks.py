"""Finding at a start or reload the mistakes that would otherwise cost a push."""

from receiver.errors import SetupError
from receiver.intake.ledger_files import share_token
from receiver.ledger.ledger import Ledger
from receiver.logs import log
from receiver.settings import Settings, source_tokens
from receiver.util.loopback import is_loopback


def check_settings(settings: Settings) -> None:
    """Raise SetupError unless a sidecar can serve with these settings."""
    settings.require_secrets()
    if settings.admin_token is None and not is_loopback(settings.admin_host):
        raise SetupError(
            f"admin_host {settings.admin_host} is not loopback, so the dashboard needs a token. "
            "Set RECEIVER_ADMIN_TOKEN, or admin_token in receiver.toml"
        )


async def prepare_credentials(settings: Settings, ledger: Ledger) -> None:
    """Generate the default token if need be, and warn of sources that admit all or nobody."""
    if settings.no_auth:
        log.warning("server.no_auth", reason="anyone who reaches the webhook can run handlers")
        return
    await share_token(ledger, settings)
    for name, source in settings.sources.items():
        other_use = source.jwt or source.signing_secrets or source.expected_only or source.agent
        if not source_tokens(settings, name) and not other_use:
            log.warning("source.no_credentials", source=name, reason="only one-task tokens pass")
