"""xformers' benchmark tables and charts. `results` is {column label: {row name: value}}."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Results = Mapping[str, Mapping[str, Any]]

CORNER_WIDTH, CELL_WIDTH = 45, 20
FILE_NAME = str.maketrans(" /-", "___", ":")


class TestCase(NamedTuple):
    function: Callable[..., Any]
    name: str


def _row_names(results: Results) -> list[str]:
    return list(dict.fromkeys(name for column in results.values() for name in column))


def pretty_print(results: Results, title: str, units: str) -> None:
    rows = [[f"Units: {units}", *results]]
    for name in _row_names(results):
        rows.append([name, *(str(column.get(name, "")) for column in results.values())])
    least = [CORNER_WIDTH] + [CELL_WIDTH] * len(results)
    widths = [max(width, *(len(row[i]) for row in rows)) for i, width in enumerate(least)]
    rows.insert(1, ["-" * width for width in widths])
    print(title)
    for row in rows:
        print("|", " | ".join(map(str.ljust, row, widths)), "|")
    print()


def pretty_plot(
    results: Results,
    title: str,
    units: str,
    filename: str | None = None,
    dash_key: str = "",
    legend_loc: str = "lower right",
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 6))
    axes = figure.subplots()
    for name in _row_names(results):
        values = [float(column.get(name, "nan")) for column in results.values()]
        axes.plot(values, "--" if dash_key and dash_key in name else "-", label=name)
    axes.set(title=title, ylabel=units)
    axes.set_xticks(range(len(results)), list(results), rotation=45, ha="right")
    axes.legend(loc=legend_loc)  # type: ignore[call-overload]
    figure.savefig(filename or f"{title}.png".translate(FILE_NAME), bbox_inches="tight")


SERVES: dict[str, dict[str, object]] = {
    "xformers.benchmarks.utils": {
        "TestCase": TestCase,
        "pretty_print": pretty_print,
        "pretty_plot": pretty_plot,
    },
}
