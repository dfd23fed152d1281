"""The sidecar beside its peers."""

import asyncio
from statistics import median, quantiles

from tests.bench import report, statements
from tests.bench.contestants import INSTANT_SERVER, PEERS, SIDECAR, installed


def rate(plan):
    """Beside the peers"""
    results = plan.interleave(
        [SIDECAR, *installed(plan.peers), INSTANT_SERVER],
        lambda each: each.measure(plan, plan.tasks(each.tasks_per_connection)),
    )
    rows = []
    for contestant, trials in results.items():
        ratio = report.median_rate(results[SIDECAR]) / report.median_rate(trials)
        rows.append(
            [
                contestant.title,
                report.rates(trials),
                report.cpu_per_delivery(trials),
                f"{median(t.client_cpu / t.seconds for t in trials):.0%}",
                f"{ratio:.2f}" if contestant in PEERS.values() else "",
            ]
        )
    header = ["", "Deliveries a second", "Server CPU a delivery", "Client busy", "Ratio"]
    report.table(header, rows)


def single(plan):
    """One sender alone"""
    hand_rolled = PEERS["hand-rolled"]
    results = plan.interleave(
        [SIDECAR, hand_rolled, PEERS["nothing"]],
        lambda each: each.measure(plan, plan.size(200), connections=1),
    )
    answers = {each: _percentiles(trials, _answer_times) for each, trials in results.items()}
    rows = [[f"{each.title}: answer", *times] for each, times in answers.items()]
    delays = _percentiles(results[SIDECAR], _handler_delays)
    rows.insert(1, [f"{SIDECAR.title}: from answer to handler start", *delays])
    report.table(
        ["", "p50", "p99"], [[title, *map(report.milliseconds, times)] for title, *times in rows]
    )
    ratio = answers[SIDECAR][0] / answers[hand_rolled][0]
    report.paragraph(f"The median answer takes {ratio:.2f} times the hand-rolled peer's.")
    counts = list(map(len, asyncio.run(statements.of_lone_pushes(plan.folder() / "receiver.db"))))
    report.table(
        ["", "Fewest", "Most"],
        [["Statements for a lone push and its outcome", str(min(counts)), str(max(counts))]],
    )


def _percentiles(trials, times):
    """The p50 and the p99, each as the median over the rounds."""
    cuts = [quantiles(times(trial), n=100, method="inclusive") for trial in trials]
    return median(cut[49] for cut in cuts), median(cut[98] for cut in cuts)


def _answer_times(trial):
    return [answer.answered_at - answer.sent_at for answer in trial.answers]


def _handler_delays(trial):
    return [
        trial.handled_at[answer.delivery.number] - answer.answered_at
        for answer in trial.answers
        if not answer.delivery.repeat
    ]
