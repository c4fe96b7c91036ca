"""The figures of one run."""

import statistics
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rich.table import Column, Table

OURS = "conversation"


class Measure(NamedTuple):
    name: str
    unit: str


@dataclass
class Report:
    """Every sample is kept. A figure is their median, and a ratio is ours over that of the other runner."""

    setup: dict[str, Any] = field(default_factory=dict)
    samples: dict[Measure, dict[str, list[float]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add(self, measure: Measure, value: float, runner: str = OURS) -> None:
        self.samples.setdefault(measure, {}).setdefault(runner, []).append(value)

    def median(self, measure: Measure, runner: str = OURS) -> float:
        return statistics.median(self.samples[measure][runner])

    def ratio(self, measure: Measure, runner: str) -> float | None:
        if runner == OURS or OURS not in self.samples[measure] or not self.median(measure, runner):
            return None
        return self.median(measure) / self.median(measure, runner)

    def as_json(self) -> dict[str, Any]:
        figures = [
            {
                "measure": measure.name,
                "unit": measure.unit,
                "runner": runner,
                "median": self.median(measure, runner),
                "ratio": self.ratio(measure, runner),
                "samples": samples,
            }
            for measure, runners in self.samples.items()
            for runner, samples in runners.items()
        ]
        return {"format": 1, "setup": self.setup, "figures": figures, "notes": self.notes}

    def as_table(self) -> Table:
        numbers = (Column(title, justify="right", no_wrap=True) for title in ("Median", "Range", "Ours ÷ it"))
        table = Table("", *numbers, box=None, pad_edge=False)
        for measure, runners in self.samples.items():
            alone = list(runners) == [OURS]
            title = f"{measure.name} ({measure.unit})"
            table.add_row(title, *(self._cells(measure, OURS) if alone else ()))
            for runner in () if alone else runners:
                table.add_row(f"  {runner}", *self._cells(measure, runner))
        return table

    def _cells(self, measure: Measure, runner: str) -> tuple[str, str, str]:
        samples, ratio = self.samples[measure][runner], self.ratio(measure, runner)
        return (
            short(self.median(measure, runner)),
            f"{short(min(samples))}–{short(max(samples))}" if min(samples) < max(samples) else "",
            "" if ratio is None else f"{short(ratio)}×",
        )


def short(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
