"""What the admin listener shows and changes."""

from collections.abc import Callable, Mapping

from msgspec import Struct

from receiver.dispatch.dispatcher import Dispatcher
from receiver.dispatch.registry import Handler
from receiver.intake.intake import Intake
from receiver.ledger.ledger import Ledger
from receiver.settings import Settings


class AdminContext(Struct, kw_only=True):
    settings: Settings
    ledger: Ledger
    intake: Intake
    handlers: Mapping[str, Handler]
    dispatcher: Dispatcher | None
    answer_observers: list[Callable[[int, float], None]]
