"""The geometry of the overview's chart: stacked bars, in percent of the plot."""

from msgspec import Struct

from receiver.ledger.report_rows import Traffic


class Span(Struct, frozen=True):
    label: str
    steps: int
    minutes: int  # in a step
    labelled: int  # every so many steps get a time under them
    time_format: str


SPANS = {
    "1h": Span("1 hour", 60, 1, 10, "%H:%M"),
    "24h": Span("24 hours", 48, 30, 8, "%H:%M"),
    "7d": Span("7 days", 56, 180, 8, "%b %d"),
}
SERIES = {"accepted": "New", "duplicate": "Duplicate", "refused": "Refused"}


class Segment(Struct, frozen=True):
    series: str
    y: float
    height: float


class Bar(Struct, frozen=True):
    x: float
    traffic: Traffic
    segments: list[Segment]
    labelled: bool


class Chart(Struct, frozen=True):
    span: Span
    bars: list[Bar]
    step: float  # a bar's width with its gap
    top: int  # the deliveries that the full height stands for
    totals: dict[str, int]


def lay_out(traffic: list[Traffic], span: Span) -> Chart:
    top = _round_up(max(sum(getattr(row, series) for series in SERIES) for row in traffic))
    step = 100 / len(traffic)
    bars = []
    for index, row in enumerate(traffic):
        y, segments = 100.0, []
        for series in SERIES:
            if count := getattr(row, series):
                # One refusal among thousands of deliveries must still show.
                height = max(100 * count / top, 1.0)
                y -= height
                segments.append(Segment(series, y, height))
        labelled = row.start % (span.labelled * span.minutes * 60) == 0
        bars.append(Bar(index * step, row, segments, labelled))
    totals = {series: sum(getattr(row, series) for row in traffic) for series in SERIES}
    return Chart(span, bars, step, top, totals)


def _round_up(peak: int) -> int:
    """A round number that is at least `peak`, and whose half is whole."""
    scale: int = 10 ** (len(str(peak)) - 1)
    return next(factor * scale for factor in (2, 4, 6, 8, 10) if factor * scale >= peak)
