"""Who is calling an agent, as far as the headers of a request show it."""

from base64 import urlsafe_b64decode
from collections.abc import Mapping

from receiver.errors import InvalidPayload
from receiver.protocol import jsontext
from receiver.protocol.digest import digest
from receiver.util.masking import is_credential_name


def caller_of(headers: Mapping[str, str]) -> str:
    """A digest of the credentials among the headers.

    A bearer JWT counts by its issuer and subject, so that a renewed one is the same caller. It is
    not verified, so the result separates callers and authenticates nobody.
    """
    return digest([[name, _jwt_subject(value) or value] for name, value in _credentials(headers)])


def credentials_of(headers: Mapping[str, str]) -> str:
    """A digest of the very credentials. It equals `caller_of` unless one of them is a JWT."""
    return digest(_credentials(headers))


def _credentials(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    found = {name.lower(): value for name, value in headers.items() if is_credential_name(name)}
    if len(found) > 1:
        found.pop("cookie", None)  # load balancers change theirs from one request to the next
    return sorted(found.items())


def _jwt_subject(header: str) -> list[object] | None:
    scheme, _, token = header.partition(" ")
    if scheme.lower() != "bearer" or token.count(".") != 2:
        return None
    try:
        claims = jsontext.loads(urlsafe_b64decode(token.split(".")[1] + "=="))
    except (ValueError, InvalidPayload):
        return None
    if not isinstance(claims, dict) or not claims.get("sub"):
        return None
    return [claims.get("iss"), claims["sub"]]
