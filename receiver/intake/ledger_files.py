"""Keeping a spool and a generated token with the ledger that they belong to.

A PostgreSQL ledger's files are named after its address, which can change. So the ledger remembers
its names, and takes over the files that it had under an earlier one. It also knows the hash of
each replica's generated token, so that all replicas accept it.
"""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

from receiver.errors import LedgerUnavailable
from receiver.intake import spool_file
from receiver.intake.push import Push
from receiver.intake.spool import Spool
from receiver.ledger.deliveries.lookups import Lookups
from receiver.ledger.ledger import Ledger
from receiver.ledger.sends.tokens import token_hash
from receiver.logs import log
from receiver.settings import (
    DEFAULT_SOURCE,
    Settings,
    has_generated_token,
    source_tokens,
    token_path,
)
from receiver.settings.token_file import take_over_token
from receiver.settings.values import is_postgres

_SHARED_NAME = "receiver"  # that of every PostgreSQL ledger in version 0.2
_SHARED_SPOOL = f"{_SHARED_NAME}.spool"


async def claim_files(ledger: Ledger, settings: Settings, spool: Spool, *, may_write: bool) -> None:
    on_postgres = is_postgres(settings.ledger)
    if not (on_postgres or settings.spool):
        return  # the files lie beside the ledger's own
    lookups = Lookups(ledger.db)
    name = settings.ledger_name if on_postgres else os.path.abspath(settings.ledger)
    names = await lookups.names()
    if may_write and name not in names:
        with suppress(LedgerUnavailable):  # a program that only reads may be on a standby
            await lookups.add_name(name)
    former = sorted(names - {name}, reverse=True)  # so the shared name comes last
    if settings.spool:  # which other ledgers may be given too
        spool.owners = (name, *former)
    if not on_postgres:
        return
    former = [each for each in former if not os.path.isabs(each)]  # from before a `migrate`
    take_over_token(settings, former)
    if may_write and os.access(token_path(settings), os.R_OK):
        await share_token(ledger, settings)
    if settings.spool:
        return
    try:
        await _rename_spool(spool, [each for each in former if each != _SHARED_NAME], may_write)
        if _SHARED_NAME in former and spool_file.has_entries(_SHARED_SPOOL):
            await _take_shared_pushes(ledger, settings, spool)
    except (OSError, spool_file.SpoolError) as error:
        log.error("spool.failed", error=str(error))
    if may_write and spool_file.has_entries(_SHARED_SPOOL):
        log.warning(
            "spool.failed",
            path=os.path.abspath(_SHARED_SPOOL),
            reason="version 0.2 left pushes of another ledger here. Serve that ledger from this "
            "folder, or give it this file as its `spool`",
        )


def shares_token(settings: Settings, source: str) -> bool:
    """Whether the source has a generated token, which may differ from one machine to the next."""
    return is_postgres(settings.ledger) and has_generated_token(settings, source)


async def share_token(ledger: Ledger, settings: Settings, source: str = DEFAULT_SOURCE) -> None:
    """Have every replica accept this folder's generated token. Call it before that is given out."""
    if shares_token(settings, source):
        hashed, lookups = token_hash(*source_tokens(settings, source)), Lookups(ledger.db)
        if not await lookups.is_generated(hashed):
            await lookups.add_generated(hashed)


async def _rename_spool(spool: Spool, former: list[str], may_write: bool) -> None:
    """Only once in each folder, since the ledger may be a copy of one that is still in use."""
    if not former or spool.path.exists():
        return
    for name in former:
        if spool_file.has_entries(f"{name}.spool"):
            old = Spool(Path(f"{name}.spool"), spool.limit)
            await old.read(after=0)  # which rolls back what a crash has left in its journal
            with suppress(FileNotFoundError):  # another process was quicker
                old.path.rename(spool.path)
            return
    if may_write and os.access(spool.path.parent, os.W_OK):
        spool.path.touch(0o600)


async def _take_shared_pushes(ledger: Ledger, settings: Settings, spool: Spool) -> None:
    """Move the pushes of the shared spool, except those that are plainly another ledger's."""

    async def may_be_ours(push: Push) -> bool:
        unchecked = push.unchecked_tokens if push.needs_token else ()
        tokens = (push.token,) if push.token else unchecked
        known = [await ledger.tokens.known_hash(push.source, token) for token in tokens]
        return push.source in settings.sources and (any(known) or not known)

    shared = Spool(Path(_SHARED_SPOOL), spool.limit)
    shared.owners = (_SHARED_NAME,)
    after = 0
    while rows := await shared.read(after):
        after = rows[-1].number
        ours = [row for row in rows if await may_be_ours(row.push)]
        await asyncio.gather(*[spool.add(row.push, row.task_key) for row in ours])
        await shared.remove([row.push.id for row in ours])
