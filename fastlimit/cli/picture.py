"""The clients' peak rates, drawn against the candidates."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from numpy.typing import NDArray

from fastlimit.cli.candidates import Candidate
from fastlimit.cli.peaks import Peaks
from fastlimit.cli.terminal import Failure, counted, shorten, visible
from fastlimit.cli.traffic import Traffic
from fastlimit.rates import Rate

_COLUMNS = 3


def check(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise Failure(f"--plot needs a name that ends in .png, .svg or .pdf, not {str(path)!r}")
    if not path.parent.is_dir():
        raise Failure(f"--plot cannot write to {str(path.parent)!r}, which is not a directory")


def draw(traffic: Traffic, candidates: Sequence[Candidate], path: Path) -> None:
    """Each period and key has a panel."""
    panels: defaultdict[tuple[str, int], set[Rate]] = defaultdict(set)
    for candidate in candidates:
        for policy in candidate.policies:
            panels[candidate.role(policy), policy.rate.period_ns].add(policy.rate)
    rows = math.ceil(len(panels) / _COLUMNS)
    columns = math.ceil(len(panels) / rows)
    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(2 + 4 * columns, 4.8 * rows), layout=ConstrainedLayoutEngine(w_pad=0.15, h_pad=0.1))
        figure.suptitle("A limit refuses the clients whose peak is to the right of its line")
        for number, ((role, period_ns), rates) in enumerate(sorted(panels.items()), 1):
            axes = figure.add_subplot(rows, columns, number)
            clients = traffic.clients[role]
            axes.set_title(
                f"{counted(len(clients.names), 'client')}, by {visible(shorten(clients.field, 30))}", size=10
            )
            _panel(axes, Peaks(traffic, role).within(period_ns), sorted(rates, key=lambda rate: rate.count))
        try:
            figure.savefig(path, dpi=130)
        except (OSError, RuntimeError) as error:
            raise Failure(f"cannot write the picture: {error}") from error


def _panel(axes: Axes, peaks: NDArray[np.intp], rates: Sequence[Rate]) -> None:
    values, counts = np.unique(peaks, return_counts=True)
    left, floor = 0.8, 50 / len(peaks)
    edges, percent_above = [left, *values], 100 * counts[::-1].cumsum()[::-1] / len(peaks)
    axes.stairs(percent_above, edges, baseline=floor, fill=True, facecolor="0.87")
    axes.stairs(percent_above, edges, baseline=floor, color="0.3")
    for number, rate in enumerate(rates):
        over = int((peaks > rate.count).sum())
        label = f"{rate}: {counted(over, 'client')} over"
        axes.axvline(max(rate.count, left), color=f"C{number}", linewidth=2, label=label)
    right = 2 * max(values[-1], rates[-1].count)
    period = str(rates[0]).partition("/")[2]
    axes.set(xscale="log", yscale="log", xlim=(left, right), ylim=(floor, 130), ylabel="Clients with a higher peak")
    axes.set_xlabel(f"Most requests in {'any' if period[0].isdigit() else 'one'} {period}")
    for axis, span, label in (axes.xaxis, right, "{:,.0f}"), (axes.yaxis, len(peaks), "{:g}%"):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 300 else (1,), numticks=8))
        axis.set_major_formatter(FuncFormatter(lambda value, _, label=label: label.format(value)))
        axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.25)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.17), frameon=False)
