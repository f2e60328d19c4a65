"""Plots of estimates. Nothing here needs a display, or touches Matplotlib's global state."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from canter.analysis.statistics import Estimate


@dataclass(frozen=True)
class Series:
    """Estimates at some of a plot's places. Series of one `group` share a colour."""

    label: str
    points: Mapping[str, Estimate]
    group: int = 0
    hollow: bool = False


def interval_plot(
    places: Sequence[str],
    series: Sequence[Series],
    *,
    title: str,
    labels: tuple[str, str],
    joined: bool,
    lines: Mapping[str, Estimate],
) -> bytes:
    """A PNG of means and intervals over named places, with level `lines` to compare them with.

    `joined` connects each series, for places that have an order.
    """
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure((max(6.4, 1.1 * len(places)), 4.4), layout="constrained")
        axes = figure.subplots()
        for (label, line), style in zip(lines.items(), ("--", ":", "-."), strict=False):
            axes.axhline(line.mean, color="0.35", linestyle=style, linewidth=1, label=label)
            axes.axhspan(line.low, line.high, color="0.5", alpha=0.12, linewidth=0)
        for index, one in enumerate(series):
            nudge = 0.24 * ((index + 0.5) / len(series) - 0.5)
            shown = [(x + nudge, one.points[p]) for x, p in enumerate(places) if p in one.points]
            axes.errorbar(
                [x for x, _ in shown],
                [point.mean for _, point in shown],
                [
                    [point.mean - point.low for _, point in shown],
                    [point.high - point.mean for _, point in shown],
                ],
                label=one.label,
                color=f"C{one.group}",
                linestyle=("--" if one.hollow else "-") if joined else "",
                marker="o",
                markerfacecolor="white" if one.hollow else None,
                capsize=3,
            )
        slant: dict[str, Any] = (
            {"rotation": 20, "ha": "right"} if max(map(len, places)) > 12 else {}
        )
        axes.set_xticks(range(len(places)), places, **slant)
        axes.set(title=title, xlabel=labels[0], ylabel=labels[1], xlim=(-0.5, len(places) - 0.5))
        axes.grid(axis="y", alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=150)
    return picture.getvalue()
