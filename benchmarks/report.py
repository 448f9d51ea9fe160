"""The benchmarks' results, as text, CSV and plots."""

import csv
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.timing import Timing

OURS = "thinops"


@dataclass
class Row:
    """One comparison. `timings` is keyed by contender; one that failed is in `failures`."""

    family: str
    section: str
    case: str
    label: str
    timings: dict[str, Timing] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    error: float | None = None
    ceiling_name: str = ""
    ceiling_ms: float | None = None
    extra: dict[str, float] = field(default_factory=dict)

    @property
    def ms(self) -> float | None:
        return self.timings[OURS].ms if OURS in self.timings else None

    @property
    def best_peer(self) -> str | None:
        peers = [name for name in self.timings if name != OURS]
        return min(peers, key=lambda name: self.timings[name].ms, default=None)

    @property
    def speedup(self) -> float | None:
        """The best peer's time over ours."""
        return self.timings[self.best_peer].ms / self.ms if self.best_peer and self.ms else None

    @property
    def of_ceiling(self) -> float | None:
        """The ceiling's time over ours."""
        return self.ceiling_ms / self.ms if self.ceiling_ms and self.ms else None


def describe_timing(timing: Timing) -> str:
    memory = "" if timing.peak_mib is None else f", {timing.peak_mib:.0f} MiB"
    return f"{timing.ms:.4g} ms{' (graph)' * timing.replayed}{memory}"


def describe(row: Row) -> str:
    """Our figures on one line, and the peers' on the next."""
    ours = [describe_timing(row.timings[OURS]) if row.ms else f"FAILED: {row.failures[OURS]}"]
    if row.speedup:
        ours.append(f"{row.speedup:.2f}x {row.best_peer}")
    if row.of_ceiling:
        ours.append(f"{row.of_ceiling:.2f}x ceiling ({row.ceiling_name}, {row.ceiling_ms:.4g} ms)")
    ours += [f"{name} {value:.3g}" for name, value in row.extra.items()]
    if row.error is not None:
        ours.append(f"error {row.error:.1e}")
    peers = {name: describe_timing(timing) for name, timing in row.timings.items()} | row.failures
    others = " | ".join(f"{name}: {text}" for name, text in peers.items() if name != OURS)
    return " | ".join(ours) + (f"\n      {others}" if others else "")


def records(row: Row) -> Iterable[dict[str, object]]:
    for name in [*row.timings, *row.failures]:
        record: dict[str, object] = {"family": row.family, "section": row.section}
        record |= {"case": row.case, "pass": row.label, "contender": name}
        record |= vars(row.timings[name]) if name in row.timings else {}
        record |= {"failure": row.failures.get(name)}
        if name == OURS:
            record |= {"error": row.error, "speedup": row.speedup, "ceiling": row.ceiling_name}
            record |= {"ceiling_ms": row.ceiling_ms, **row.extra}
        yield record


def save_csv(rows: list[Row], machine: Mapping[str, str], path: Path) -> None:
    """A line per contender of each comparison."""
    lines = [{**record, **machine} for row in rows for record in records(row)]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for line in lines for key in line)))
        writer.writeheader()
        writer.writerows(lines)


def save_plots(rows: list[Row], machine: Mapping[str, str], folder: Path) -> None:
    """A chart of times for each pass of each section."""
    from matplotlib.figure import Figure

    charts: dict[str, list[Row]] = {}
    for row in rows:
        charts.setdefault(f"{row.family} {row.section} {row.label}", []).append(row)
    for title, members in charts.items():
        figure = Figure(figsize=(9, 2 + 0.3 * len(members)), layout="constrained")
        axes = figure.subplots()
        for name in dict.fromkeys(name for row in members for name in row.timings):
            timed = [row for row in members if name in row.timings]
            times = [row.timings[name].ms for row in timed]
            axes.plot(times, [row.case for row in timed], "o" if name == OURS else "x", label=name)
        axes.set(xscale="log", xlabel="ms", title=f"{title}, {machine['device']}")
        axes.invert_yaxis()
        axes.grid(axis="y")
        axes.legend()
        figure.savefig(folder / (re.sub(r"\W+", "-", title) + ".png"))
