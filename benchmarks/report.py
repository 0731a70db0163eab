"""Results as a table, as JSON and as a chart."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from tabulate import tabulate


@dataclass
class Table:
    """Rows of measurements. Each has a "case", and "ratio" is bpfast's lead on the best peer."""

    title: str
    rows: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, row: dict[str, Any]) -> None:
        self.rows.append(row)
        print(f"  {row['case']}", flush=True)

    def add_race(self, case: str, ours: Any, theirs: dict[str, Any], scale: float) -> None:
        """Each result is its seconds, and perhaps its loss."""
        best = min(theirs.values())
        row = {"case": case, "bpfast": ours[0] * scale}
        row |= {name: result[0] * scale for name, result in theirs.items()}
        losses = {"loss": ours[1], "best peer's loss": best[1]} if len(ours) > 1 else {}
        self.add(row | {"ratio": best[0] / ours[0]} | losses)

    def note_mean(
        self, column: str, meaning: str, rows: list[dict[str, Any]] | None = None
    ) -> None:
        values = [row[column] for row in rows or self.rows if not math.isnan(row[column])]
        self.notes.append(
            f"{meaning}: geometric mean {geometric_mean(values):#.3g}, "
            f"from {min(values):.2f} to {max(values):.2f}."
        )

    def __str__(self) -> str:
        rows = [{name: _shown(value) for name, value in row.items()} for row in self.rows]
        table = tabulate(rows, "keys", "github", disable_numparse=True)
        return "\n\n".join([f"### {self.title}", table, *self.notes]) + "\n"


def _shown(value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def save(tables: list[Table], machine: dict[str, Any], stem: Path) -> None:
    stem.parent.mkdir(parents=True, exist_ok=True)
    record = {"machine": machine, "tables": [asdict(table) for table in tables]}
    stem.with_suffix(".json").write_text(json.dumps(record, indent=1), "utf-8")
    stem.with_suffix(".md").write_text("\n".join(map(str, tables)), "utf-8")
    charted = [table for table in tables if all("ratio" in row for row in table.rows)]
    if charted:
        draw(charted, machine, stem.with_suffix(".png"))


def draw(tables: list[Table], machine: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    heights = [len(table.rows) + 2 for table in tables]
    figure = Figure(figsize=(7.5, 0.27 * sum(heights) + 0.6), layout="constrained")
    panels = figure.subplots(len(tables), squeeze=False, height_ratios=heights)[:, 0]
    for axes, table in zip(panels, tables, strict=True):
        ratios = [row["ratio"] for row in table.rows]
        bars = axes.barh(range(len(ratios)), ratios, tick_label=[r["case"] for r in table.rows])
        axes.bar_label(bars, fmt="%.1f×", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.invert_yaxis()
        axes.set_title(table.title.partition(" (")[0], loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlabel(
        f"times faster than the best peer\n{machine['processor']}, {machine['cores']} cores, "
        f"{machine['target']}"
    )
    figure.savefig(path, dpi=110)
