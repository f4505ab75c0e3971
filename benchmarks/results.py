"""Benchmark results: kept between runs in build/, and laid out as the docs' tables."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

SAVED = Path(__file__).parent.parent / "build" / "benchmarks.json"


@dataclass
class Result:
    section: str
    work: str
    ours: float
    peers: dict[str, float]  # in the same unit; less is better
    unit: str = "ns"
    target: float | None = None  # for the ratio; or, with no peers, the most that `ours` may be

    @property
    def best_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def ratio(self) -> float:
        return self.peers[self.best_peer] / self.ours

    def figure(self, value: float) -> str:
        return f"{value:,.0f} {self.unit}" if value >= 100 else f"{value:.3g} {self.unit}"

    def row(self) -> str:
        if self.peers:
            against = f"{self.figure(self.peers[self.best_peer])} ({self.best_peer}) | {self.ratio:.2f}x"
            goal = self.target and f"{self.target:g}x" + ("" if self.ratio >= self.target else ", **missed**")
        else:
            against = " | "
            goal = self.target and self.figure(self.target) + ("" if self.ours <= self.target else ", **missed**")
        return f"| {self.work} | {self.figure(self.ours)} | {against} | {goal or ''} |"


def load() -> list[Result]:
    return [Result(**fields) for fields in json.loads(SAVED.read_text())] if SAVED.exists() else []


def save(results: list[Result]) -> None:
    """Replace the saved results for the same work."""
    merged = {(result.section, result.work): result for result in [*load(), *results]}
    SAVED.parent.mkdir(exist_ok=True)
    SAVED.write_text(json.dumps([asdict(result) for result in merged.values()], indent=1))


def as_markdown(results: list[Result]) -> str:
    lines = []
    for section in dict.fromkeys(result.section for result in results):
        lines += [
            "",
            f"### {section}",
            "",
            "| Work | fastlimit | Best other | Ratio | Target |",
            "|---|--:|--:|--:|--:|",
        ]
        lines += [result.row() for result in results if result.section == section]
    return "\n".join(lines) + "\n"
