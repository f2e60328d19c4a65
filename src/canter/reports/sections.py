"""What a report says of the groups of runs on one task, and of all tasks together."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from canter.analysis.plots import Band, Series, curve_plot, interval_plot, ranking_plot, share_plot
from canter.analysis.statistics import Estimate, interquartile_mean, mean_of, probability_of_beating
from canter.reports.page import Page
from canter.reports.records import Group, differing, shown

MOST_SHOWN = 10  # groups that have a colour, and are compared in pairs
POINTS = 200  # along a curve
AXES = {"Steps": "steps", "Training time, s": "seconds"}
MEANINGS = {
    "return_mean": "return of the last 100 training episodes",
    "eval_return": "return in evaluation",
    "eval_success": "success in evaluation",
    "ope_dm": "return by fitted Q evaluation",
    "validation_accuracy": "share of held-out actions repeated",
}
Scores = Mapping[str, Sequence[Sequence[float]]]  # by group: for each task, of each run


def meaning(key: str) -> str:
    return MEANINGS.get(key, key)


def curves(page: Page, stem: str, task: str, groups: Sequence[Group], key: str) -> None:
    panels = {
        name: [band for place, group in enumerate(groups) for band in _band(group, x, key, place)]
        for name, x in AXES.items()
    }
    grey = f" Only the best {MOST_SHOWN} groups have a colour." * (len(groups) > MOST_SHOWN)
    page.figure(
        f"{stem}-{key}",
        curve_plot(panels, title=task, label=meaning(key).capitalize()),
        f"The {meaning(key)}. A line is the mean over seeds, and its band runs from the lowest "
        f"seed to the highest. A run that ended sooner keeps its last value.{grey}",
    )


def generalization(page: Page, stem: str, task: str, groups: Sequence[Group]) -> None:
    groups = [g for g in groups if None not in g.scores("eval_train_return")][:MOST_SHOWN]
    if not groups:
        return
    wins = all(None not in g.scores("eval_success") for g in groups)
    measure = "success" if wins and groups[0].runs[0].last("eval_normalized") is None else "return"
    splits = {"training levels": f"eval_train_{measure}", "unseen levels": f"eval_{measure}"}
    bands = [
        band
        for place, group in enumerate(groups)
        for split, key in splits.items()
        for band in _band(group, "steps", key, place, dashed=split == "training levels")
    ]
    page.heading("Training against unseen levels")
    title = f"{task}: training levels dashed, unseen ones solid"
    figure = curve_plot({"Steps": bands}, title=title, label=measure.capitalize())
    page.figure(
        f"{stem}-levels", figure, "Evaluations during training. The table has the last ones."
    )
    ends = {split: [mean_of(g.scores(key)) for g in groups] for split, key in splits.items()}
    page.table(
        ["Group", *(f"{measure.capitalize()} on {split}" for split in splits), "Gap"],
        [
            [group.label, _cell(train), _cell(test), f"{train.mean - test.mean:.3g}"]
            for group, train, test in zip(groups, *ends.values(), strict=True)
        ],
    )
    if len(groups) > 1:
        places = [group.label for group in groups]
        series = [
            Series(split, dict(zip(places, map(_drawable, points), strict=True)), place, not place)
            for place, (split, points) in enumerate(ends.items())
        ]
        labels = "", measure.capitalize()
        figure = interval_plot(places, series, title=task, labels=labels, joined=False, lines={})
        page.figure(
            f"{stem}-gap", figure, "At the end: means, with Student's 95% intervals over seeds."
        )


def comparison(
    page: Page, stem: str, title: str, scores: Scores, about: str, sign: int
) -> dict[str, Any]:
    """Groups come in order of merit. Returns the figures of the two tables."""
    means = {label: interquartile_mean(tasks) for label, tasks in scores.items()}
    flat = {label: [x for task in tasks for x in task] for label, tasks in scores.items()}
    top = list(scores)[:MOST_SHOWN]
    page.heading("Final scores")
    page.figure(
        f"{stem}-scores",
        ranking_plot([(n, means[n], flat[n]) for n in top], title=title, label=about.capitalize()),
        f"The {about}: interquartile means with 95% bootstrap intervals, over a mark for each run. "
        "One seed has no interval, and with fewer than about ten the interval is too narrow.",
    )
    page.table(
        ["Group", "Runs", "Interquartile mean", "Mean", "Lowest", "Highest"],
        [
            [n, len(x), _cell(means[n]), *(f"{f(x):.4g}" for f in (statistics.fmean, min, max))]
            for n, x in flat.items()
        ],
    )
    signed = {label: [sign * np.array(task) for task in scores[label]] for label in top}
    chances: dict[tuple[str, str], Estimate] = {}
    for place, one in enumerate(top):
        for other in top[place + 1 :]:
            chances[one, other] = found = probability_of_beating(signed[one], signed[other])
            chances[other, one] = Estimate(1 - found.mean, 1 - found.high, 1 - found.low)
    if chances:
        page.heading("Probability of improvement")
        page.text("That a run of the row's group beats one of the column's. A tie counts half.")
        cells = {pair: _cell(chance, ".2f") for pair, chance in chances.items()}
        page.table(["", *top], [[a, *(cells.get((a, b), "") for b in top)] for a in top])
    return {
        "groups": [
            {"label": label, "scores": flat[label], "iqm": found.mean, "interval": found.interval}
            for label, found in means.items()
        ],
        "improvement": [
            {"of": one, "over": other, "probability": found.mean, "interval": found.interval}
            for (one, other), found in chances.items()
        ],
    }


def settings(page: Page, groups: Sequence[Group]) -> None:
    names, tables = differing(groups), [group.settings for group in groups]
    if names:
        page.heading("Settings that differ")
        grid = [
            [group.label, *(shown(table[name]) if name in table else "" for name in names)]
            for group, table in zip(groups, tables, strict=True)
        ]
        header, *rows = [["", *names], *grid]
        if len(names) > len(groups):
            header, *rows = map(list, zip(header, *rows, strict=True))
        page.table(header, rows)


def times(page: Page, stem: str, task: str, groups: Sequence[Group]) -> None:
    def mean_times(group: Group) -> dict[str, float]:
        jobs = {job: None for run in group.runs for job in run.times}
        return {j: statistics.fmean(run.times.get(j, 0) for run in group.runs) for j in jobs}

    page.heading("Where the time went")
    rows = {group.label: mean_times(group) for group in groups[:MOST_SHOWN]}
    page.figure(
        f"{stem}-time",
        share_plot(rows, title=task, label="Seconds"),
        "Means over seeds. Seeds that trained together each count all of their shared time. In a "
        "fused run, simulating, acting and learning are one program, shown as training.",
    )


def runs(page: Page, groups: Sequence[Group], key: str) -> None:
    page.heading("Runs")
    page.table(
        ["Run", "Group", "Seed", "Steps", "Seconds", "Parameters", "Score", "State"],
        [
            [
                *(run.name, group.label, run.settings["seed"], f"{run.rows[-1]['steps']:,}"),
                *(f"{sum(run.times.values()):.1f}", f"{run.parameters:,}", f"{run.last(key):.4g}"),
                run.state,
            ]
            for group in groups
            for run in group.runs
        ],
    )


def _band(group: Group, x: str, y: str, place: int, dashed: bool = False) -> list[Band]:
    lines = [run.curve(x, y) for run in group.runs]
    if not all(line.size for line in lines):
        return []
    moments = np.unique(np.concatenate([line[0] for line in lines]))
    moments = moments[moments >= max(line[0, 0] for line in lines)]
    grid = moments if len(moments) <= POINTS else np.linspace(moments[0], moments[-1], POINTS)
    label = f"{group.label} ({len(lines)} seeds)" if len(lines) > 1 else group.label
    ys, named = np.array([np.interp(grid, *line) for line in lines]), place < MOST_SHOWN
    return [
        Band(label if named and not dashed else None, grid, ys, place if named else None, dashed)
    ]


def _cell(found: Estimate, form: str = ".4g") -> str:
    interval = f" ({found.low:{form}} to {found.high:{form}})" if math.isfinite(found.low) else ""
    return f"{found.mean:{form}}{interval}"


def _drawable(found: Estimate) -> Estimate:
    return found if math.isfinite(found.low) else Estimate(*[found.mean] * 3)
