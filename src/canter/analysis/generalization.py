"""A generalization study's scores as estimates, a table and a plot."""

from collections.abc import Mapping, Sequence
from typing import Any

from canter.analysis.plots import Series, as_file, interval_plot
from canter.analysis.statistics import Estimate, mean_of
from canter.analysis.sweep import aligned

Scores = Mapping[int, Mapping[str, Any]]  # `Score.to_json`, by seed


def summarise(
    about: Mapping[str, str],
    arms: Sequence[tuple[int, str, Scores]],
    blind: Mapping[str, Any] | None,
) -> dict[str, Any]:
    """Success is the measure, but on Procgen, where many games are seldom finished, the return."""
    measure = "mean" if blind and "normalized" in blind else "success_rate"

    def estimate(scores: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        found = mean_of([score[measure] for score in scores])
        low, high = scores[0]["interval" if measure == "mean" else "success_interval"]
        if len(scores) > 1:
            low, high = (
                found.interval if measure == "mean" else (max(found.low, 0), min(found.high, 1))
            )
        return {"mean": found.mean, "interval": [low, high]}

    rows = []
    for levels, regulariser, by_seed in arms:
        scores = list(by_seed.values())
        gaps = mean_of([score["train"][measure] - score[measure] for score in scores])
        rows.append(
            {
                "levels": levels or None,
                "regulariser": regulariser,
                "train": estimate([score["train"] for score in scores]),
                "test": estimate(scores),
                "gap": gaps.mean,
                "interval_over": "seeds" if len(scores) > 1 else "episodes",
                "runs": [{"seed": seed, **score} for seed, score in by_seed.items()],
            }
        )
    return {**about, "measure": measure, "arms": rows, "blind": blind and estimate([blind])}


def table(results: Mapping[str, Any]) -> str:
    def cell(entry: Mapping[str, Any]) -> str:
        return "{:.1f} ({:.1f} to {:.1f})".format(*_shown(results, entry))

    lines = [["Levels", "Regulariser", "Seeds", "Train", "Test", "Gap"]]
    for arm in results["arms"]:
        gap = _shown(results, arm["train"]).mean - _shown(results, arm["test"]).mean
        facts = [_levels(arm), arm["regulariser"], str(len(arm["runs"]))]
        lines.append([*facts, cell(arm["train"]), cell(arm["test"]), f"{gap:.1f}"])
    if not results["arms"]:
        return ""
    floor = f"Best blind policy: {cell(results['blind'])}"
    return "\n".join([_heading(results), aligned(lines), floor])


def draw(results: Mapping[str, Any]) -> bytes:
    """Train against test, along the counts of levels if there are several."""
    arms = results["arms"]
    by_levels = len({arm["levels"] for arm in arms}) > 1
    curves: dict[str, dict[str, Any]] = {}
    for arm in arms:
        curve, place = (arm["regulariser"], _levels(arm)) if by_levels else ("", arm["regulariser"])
        curves.setdefault(curve, {})[place] = arm
    series = [
        Series(
            f"{name}, {label}" if len(curves) > 1 else label,
            {place: _shown(results, arm[split]) for place, arm in points.items()},
            group if len(curves) > 1 else int(split == "test"),
            hollow=split == "train",
        )
        for group, (name, points) in enumerate(curves.items())
        for split, label in (("train", "training levels"), ("test", "unseen levels"))
    ]
    places = list({place: None for points in curves.values() for place in points})
    along = "Training levels" if by_levels else f"Regulariser, with {_levels(arms[0])} levels"
    figure = interval_plot(
        places,
        series,
        title=f"{results['method']} on {results['env']}",
        labels=(along, _heading(results)),
        joined=by_levels,
        lines={"best blind policy": _shown(results, results["blind"])},
    )
    return as_file(figure)


def _heading(results: Mapping[str, Any]) -> str:
    over = " or ".join(sorted({arm["interval_over"] for arm in results["arms"]}))
    measure = "Mean return" if results["measure"] == "mean" else "Success, %"
    return f"{measure} (95% intervals over {over})"


def _shown(results: Mapping[str, Any], entry: Mapping[str, Any]) -> Estimate:
    scale = 1 if results["measure"] == "mean" else 100
    return Estimate(*(scale * value for value in (entry["mean"], *entry["interval"])))


def _levels(arm: Mapping[str, Any]) -> str:
    return f"{arm['levels']:,}" if arm["levels"] else "unbounded"
