"""Writes the saved results into docs/benchmarks.md, and draws the docs' two pictures."""

import random
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.results import as_markdown, load
from fastlimit import FixedWindow, LeakyBucket, Limiter, ManualClock, SlidingLog, SlidingWindow, TokenBucket

DOCS = Path(__file__).parent.parent / "docs"
START, END = "<!-- results -->\n", "\n<!-- end of results -->"
CHARTED = "A rate string beside every peer, "
OURS, OTHERS, REFUSED = "#1f6feb", "#9aa4af", "#d9534f"

plt.rcParams.update({"svg.hashsalt": "fastlimit", "axes.spines.top": False, "axes.spines.right": False})


def write_tables(results):
    page = DOCS / "benchmarks.md"
    before, rest = page.read_text().split(START)
    page.write_text(before + START + as_markdown(results) + END + rest.split(END)[1])


def save(figure, name):
    figure.savefig(DOCS / name, metadata={"Date": None})


def draw_speeds(results):
    charted = [result for result in results if result.work.startswith(CHARTED)]
    heights = [len(result.peers) + 1 for result in charted]
    figure, panels = plt.subplots(len(charted), figsize=(8, 4.8), height_ratios=heights, layout="constrained")
    for result, axes in zip(charted, panels, strict=True):
        times = dict(sorted({"fastlimit": result.ours, **result.peers}.items(), key=lambda item: -item[1]))
        colours = [OURS if name == "fastlimit" else OTHERS for name in times]
        bars = axes.barh(list(times), [1000 / ns for ns in times.values()], color=colours)
        axes.bar_label(bars, [f"{1000 / ns:.1f}  ({ns:,.0f} ns a call)" for ns in times.values()], padding=4)
        axes.set_title(result.work.removeprefix(CHARTED), loc="left", fontsize="medium")
        axes.margins(x=0.3)
    panels[-1].set_xlabel("millions of decisions a second on one thread; fastlimit is given a rate string")
    save(figure, "speed.svg")


def draw_policies():
    """One hit opens the window, a crowd arrives just before its end, and then traffic runs at twice the rate."""
    choose = random.Random(2)
    arrivals = [0, *(8.5 + step / 10 for step in range(30)), *sorted(choose.uniform(12, 40) for _ in range(56))]
    rate = "10/10s"
    policies = [TokenBucket(rate), LeakyBucket(rate), FixedWindow(rate), SlidingWindow(rate, 4), SlidingLog(rate)]
    figure, axes = plt.subplots(figsize=(9, 3.4), layout="constrained")
    labels = []
    for row, policy in enumerate(policies):
        clock = ManualClock()
        limiter, passed, refused = Limiter(policy, clock=clock), [], []
        for arrival in arrivals:
            clock.advance(ns=round(arrival * 1e9) - clock.now_ns)
            decision = limiter.hit()
            (passed if decision else refused).append(round(arrival + decision.delay, 6))
        most = max(sum(0 <= round(other - time, 6) < 10 for other in passed) for time in passed)
        labels.append(f"{type(policy).__name__}\n{most} in its busiest 10 s")
        axes.eventplot(passed, lineoffsets=row, linelengths=0.5, colors=OURS, label="_" * bool(row) + "goes ahead")
        axes.plot(refused, [row + 0.36] * len(refused), ".", ms=3, color=REFUSED, label="_" * bool(row) + "refused")
    axes.set_yticks(range(len(policies)), labels)
    axes.invert_yaxis()
    axes.set_xlabel("seconds; each policy is 10 per 10 seconds")
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    save(figure, "policies.svg")


if __name__ == "__main__":
    results = load()
    write_tables(results)
    draw_speeds(results)
    draw_policies()
