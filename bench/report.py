"""Tables and charts, and their place in docs/performance.md."""

import re
from dataclasses import dataclass, field
from html import escape
from pathlib import Path


@dataclass
class Table:
    name: str
    """Marks the table's place in the docs: <!-- bench:NAME --> ... <!-- /bench -->."""
    title: str
    columns: list[str]
    rows: list[list[str]] = field(default_factory=list)
    chart: dict[str, dict[str, float]] = field(default_factory=dict)
    """Seconds by case and tool, if the table should be drawn too."""

    def add(self, *cells: str | float) -> None:
        self.rows.append(
            [cell if isinstance(cell, str) else _figure(cell) for cell in cells]
        )

    def markdown(self, conditions: str) -> str:
        widths = [
            max(map(len, column))
            for column in zip(self.columns, *self.rows, strict=True)
        ]
        rows = [self.columns, ["-" * width for width in widths], *self.rows]
        lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
        return "\n".join([f"{self.title} ({conditions}):", "", *lines])

    def draw(self, directory: Path) -> None:
        if self.chart:
            directory.mkdir(parents=True, exist_ok=True)
            (directory / f"{self.name}.svg").write_text(_bars(self.chart))


def against_goal(ratio: float, goal: float) -> str:
    return f"{ratio:.2f}x ({'meets' if ratio >= goal else 'misses'} {goal:g}x)"


def at_most(ratio: float, most: float) -> str:
    return f"{ratio:.2f}x ({'meets' if ratio <= most else 'misses'} {most:g}x)"


def verdict(added: float, goal: float, unit: str) -> str:
    return (
        f"{added:.2f} {unit} ({'meets' if added <= goal else 'misses'} {goal:g} {unit})"
    )


def publish(table: Table, conditions: str, docs: Path) -> None:
    """Puts a table between its marks, or at the end of the page if it has none yet."""
    page = docs / "performance.md"
    picture = f"\n\n![{table.title}]({table.name}.svg)" if table.chart else ""
    block = f"<!-- bench:{table.name} -->\n{table.markdown(conditions)}{picture}\n<!-- /bench -->"
    marks = re.compile(
        f"<!-- bench:{re.escape(table.name)} -->.*?<!-- /bench -->", re.DOTALL
    )
    text, found = marks.subn(lambda _: block, page.read_text())
    page.write_text(text if found else f"{text}\n{block}\n")
    table.draw(docs)


def _figure(value: float) -> str:
    return (
        f"{value:.2f}"
        if value < 10
        else f"{value:.1f}"
        if value < 100
        else f"{value:,.0f}"
    )


def _bars(cases: dict[str, dict[str, float]]) -> str:
    """A group of bars for each case, the longest for the fastest tool."""
    left, longest, step = 190, 400, 18
    shapes = [
        '<text x="10" y="20">Speed, relative to the fastest (longer is better)</text>'
    ]
    y = 30
    for case, tools in cases.items():
        y += step + 8
        shapes.append(f'<text x="10" y="{y}" font-weight="bold">{escape(case)}</text>')
        for tool, seconds in sorted(tools.items(), key=lambda item: item[1]):
            length = longest * min(tools.values()) / seconds
            colour = "#0969da" if tool.startswith("sstage") else "#afb8c1"
            shapes += [
                f'<text x="{left - 8}" y="{y}" text-anchor="end">{escape(tool)}</text>',
                f'<rect x="{left}" y="{y - 11}" width="{length:.0f}" height="14" fill="{colour}"/>',
                f'<text x="{left + length + 6:.0f}" y="{y}">{_figure(seconds)} s</text>',
            ]
            y += step
        y -= step // 2
    size = f'width="{left + longest + 70}" height="{y + 10}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>", ""])
