"""The geometry of the overview's chart: stacked bars, in percent of the plot."""

from msgspec import Struct

from receiver.ledger.reports.rows import Traffic


class Span(Struct, frozen=True, kw_only=True):
    """A period that the chart can show, with one bar for each step."""

    label: str
    steps: int
    minutes: int  # the length of a step
    steps_per_label: int
    time_format: str


SPANS = {
    "1h": Span(label="1 hour", steps=60, minutes=1, steps_per_label=10, time_format="%H:%M"),
    "24h": Span(label="24 hours", steps=48, minutes=30, steps_per_label=8, time_format="%H:%M"),
    "7d": Span(label="7 days", steps=56, minutes=180, steps_per_label=8, time_format="%b %d"),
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
                segments.append(Segment(series=series, y=y, height=height))
        labelled = row.start % (span.steps_per_label * span.minutes * 60) == 0
        bars.append(Bar(x=index * step, traffic=row, segments=segments, labelled=labelled))
    totals = {series: sum(getattr(row, series) for row in traffic) for series in SERIES}
    return Chart(span=span, bars=bars, step=step, top=top, totals=totals)


def _round_up(peak: int) -> int:
    """A round number that is at least `peak`, and whose half is whole."""
    scale: int = 10 ** (len(str(peak)) - 1)
    return next(factor * scale for factor in (2, 4, 6, 8, 10) if factor * scale >= peak)
