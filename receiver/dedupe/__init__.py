"""Which parts of a delivery are new. The rules are pure, and the same for every database.

A label such as S2 in a comment names a rule of docs/identity.md.
"""

from receiver.dedupe.changes import Changes, Delivery, Known, NeedsMore
from receiver.dedupe.decide import decide, wanted_facts

__all__ = ["Changes", "Delivery", "Known", "NeedsMore", "decide", "wanted_facts"]
