"""Which parts of a delivery are new. `decide` holds every rule, for every database."""

from receiver.dedupe.decide import decide, wanted_facts
from receiver.dedupe.state import Changes, Delivery, Known, NeedsFacts

__all__ = ["Changes", "Delivery", "Known", "NeedsFacts", "decide", "wanted_facts"]
