"""Plots of estimates. Nothing here needs a display, or changes Matplotlib's global state."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from canter.analysis.statistics import Estimate

AS_TEXT: Any = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42}


@dataclass(frozen=True)
class Series:
    """Estimates at some of a plot's places. Series of one `group` share a colour."""

    label: str
    points: Mapping[str, Estimate]
    group: int = 0
    hollow: bool = False


@dataclass(frozen=True)
class Band:
    """One curve for each seed, [seed, x], drawn as their mean within their range."""

    label: str | None
    x: np.ndarray
    ys: np.ndarray
    group: int | None  # None is grey
    dashed: bool = False


def as_file(figure: Any, kind: str = "png", dpi: int = 150) -> bytes:
    import matplotlib

    with matplotlib.rc_context(AS_TEXT), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file := io.BytesIO(), format=kind, dpi=dpi)
    return file.getvalue()


@contextmanager
def _drawing(size: tuple[float, float], columns: int = 1, **sharing: Any) -> Iterator[Any]:
    """A figure. Whatever its first axes label goes in a legend under it."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(AS_TEXT):
        figure = Figure(size, layout="constrained")
        for axes in figure.subplots(1, columns, squeeze=False, **sharing)[0]:
            axes.grid(axis="y", alpha=0.25)
            axes.spines[["top", "right"]].set_visible(False)
        yield figure
        handles, labels = figure.axes[0].get_legend_handles_labels()
        if labels:
            across = int(np.clip(size[0] * 11 // (max(map(len, labels)) + 6), 1, 4))
            figure.set_figheight(size[1] + 0.22 * ((len(labels) - 1) // across))
            figure.legend(handles, labels, loc="outside lower center", ncols=across, frameon=False)


def interval_plot(
    places: Sequence[str],
    series: Sequence[Series],
    *,
    title: str,
    labels: tuple[str, str],
    joined: bool,
    lines: Mapping[str, Estimate],
) -> Any:
    """Means and intervals over named places, with level `lines` to compare them with.

    `joined` connects each series, for places that have an order.
    """
    with _drawing((max(6.4, 1.1 * len(places)), 4.4)) as figure:
        (axes,) = figure.axes
        for (label, line), style in zip(lines.items(), ("--", ":", "-."), strict=False):
            axes.axhline(line.mean, color="0.35", linestyle=style, linewidth=1, label=label)
            axes.axhspan(line.low, line.high, color="0.5", alpha=0.12, linewidth=0)
        for index, one in enumerate(series):
            nudge = 0.24 * ((index + 0.5) / len(series) - 0.5)
            shown = [(x + nudge, one.points[p]) for x, p in enumerate(places) if p in one.points]
            axes.errorbar(
                [x for x, _ in shown],
                [point.mean for _, point in shown],
                _reaches([point for _, point in shown]),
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
    return figure


def curve_plot(panels: Mapping[str, Sequence[Band]], *, title: str, label: str) -> Any:
    """Side by side, a panel for each x axis."""
    from matplotlib.ticker import EngFormatter

    with _drawing((3.6 + 3.2 * len(panels), 4), len(panels), sharey=True) as figure:
        for axes, (name, bands) in zip(figure.axes, panels.items(), strict=True):
            for band in bands:
                colour = "0.75" if band.group is None else f"C{band.group}"
                style = "o" if len(band.x) == 1 else "--" if band.dashed else "-"
                order = 1 if band.group is None else 2
                axes.plot(band.x, band.ys.mean(0), style, c=colour, label=band.label, zorder=order)
                if len(band.ys) > 1 and band.group is not None:
                    ends = band.ys.min(0), band.ys.max(0)
                    axes.fill_between(band.x, *ends, color=colour, alpha=0.18, linewidth=0)
            axes.set(xlabel=name, xlim=(0, None))
            if axes.get_xlim()[1] >= 10_000:
                axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        figure.axes[0].set_ylabel(label)
        figure.suptitle(title)
    return figure


def ranking_plot(
    rows: Sequence[tuple[str, Estimate, Sequence[float]]], *, title: str, label: str
) -> Any:
    """For each name, an estimate with its interval, over the values that it came from."""
    with _drawing((10, 1.4 + 0.4 * len(rows))) as figure:
        (axes,) = figure.axes
        for place, (_, point, values) in enumerate(rows):
            reach = _reaches([point]) if np.isfinite(point).all() else None
            axes.errorbar(point.mean, place, xerr=reach, color=f"C{place}", marker="o", capsize=4)
            axes.plot(values, [place + 0.22] * len(values), "|", color=f"C{place}", alpha=0.6)
        axes.set_yticks(range(len(rows)), [name for name, _, _ in rows])
        axes.set(title=title, xlabel=label, ylim=(len(rows) - 0.5, -0.5))
    return figure


def share_plot(rows: Mapping[str, Mapping[str, float]], *, title: str, label: str) -> Any:
    """For each name, a bar that is stacked from its parts."""
    with _drawing((10, 1.8 + 0.4 * len(rows))) as figure:
        (axes,), left = figure.axes, np.zeros(len(rows))
        for index, part in enumerate({part: None for row in rows.values() for part in row}):
            widths = [row.get(part, 0.0) for row in rows.values()]
            axes.barh(range(len(rows)), widths, 0.6, left, color=f"C{index}", label=part)
            left += widths
        axes.set_yticks(range(len(rows)), list(rows))
        axes.grid(False)
        axes.set(
            title=title, xlabel=label, xlim=(0, 1.03 * left.max()), ylim=(len(rows) - 0.5, -0.5)
        )
    return figure


def reward_plot(episodes: Sequence[Sequence[float]]) -> Any:
    """Each step's reward and the return so far, for the last ten episodes."""
    with _drawing((10, 4), 2) as figure:
        for number, rewards in list(enumerate(episodes, 1))[-10:]:
            steps = np.arange(1, len(rewards) + 1)
            figure.axes[0].plot(steps, rewards, ".-", label=f"episode {number}")
            figure.axes[1].plot(steps, np.cumsum(rewards), ".-")
        for axes, name in zip(figure.axes, ("Reward", "Return so far"), strict=True):
            axes.set(xlabel="Step", ylabel=name)
    return figure


def _reaches(points: Sequence[Estimate]) -> np.ndarray:
    return np.maximum([[p.mean - p.low for p in points], [p.high - p.mean for p in points]], 0)
