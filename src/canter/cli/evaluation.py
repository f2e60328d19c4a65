"""The `eval` command: a run or its seeds, perhaps at each checkpoint, or along a sweep."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import canter.api as api
from canter.analysis.evaluation import scoring
from canter.analysis.scores import Score
from canter.analysis.statistics import mean_of
from canter.analysis.sweep import as_csv, as_text, points_of, row_of
from canter.cli.arguments import Result, pairs_of, settings_of
from canter.core.errors import SettingError
from canter.core.parsing import coerce, split_items
from canter.core.settings import Count, Natural
from canter.io.files import write_output
from canter.io.folder import Folder
from canter.run import stored_task


def evaluate(args: Namespace) -> Result:
    if args.csv and not args.csv.lower().endswith(".csv"):
        raise SettingError(f"{args.csv} must end in .csv.")
    if args.sweep and args.checkpoints:
        raise SettingError("Give --sweep or --checkpoints. To sweep a checkpoint, give its file.")
    root = Folder(Path(args.run))
    alone = root.path.is_file() or root.is_run()
    paths = [root.path] if alone else [one.path for one in root.members()]
    data, lines, rows = (_swept if args.sweep else _plain)(args, paths, alone)
    if args.csv:
        write_output(Path(args.csv), as_csv(rows))
    return data, "\n".join(lines), 0


def _plain(args: Namespace, paths: list[Path], alone: bool) -> tuple[Any, list[str], list[Any]]:
    each, lines, rows = [], [], []
    for path in paths:
        (_, last), *earlier = _scores(args, path, {})
        each.append({"run": str(path), **last.to_json()})
        lines.append(f"{'' if alone else f'{path.name}: '}Mean return {last}")
        lines += [f"At {steps:,} steps: {score}" for steps, score in earlier]
        if args.checkpoints:
            each[-1]["checkpoints"] = [{"steps": n, **score.to_json()} for n, score in earlier]
        points = [({"steps": n}, score) for n, score in earlier] or [({}, last)]
        rows += [row_of({"run": path.name, **point}, score.to_json()) for point, score in points]
    if alone:
        return each[0], lines, rows
    data = _over_seeds(each) | {"actions": each[0]["actions"], "runs": each}
    low, high = data["interval"]
    lines.append(f"Over seeds: {data['mean']:.6g} (95% interval {low:.6g} to {high:.6g})")
    return data, lines, rows


def _swept(args: Namespace, paths: list[Path], alone: bool) -> tuple[Any, list[str], list[Any]]:
    over = {name.removeprefix("env."): x for name, x in pairs_of("--sweep", args.sweep, "g=2:20:7")}
    results = []
    for point in points_of(over):
        each = [_scores(args, path, point)[0][1].to_json() for path in paths]
        results.append({"env_kwargs": point, **(each[0] if alone else _over_seeds(each))})
    rows = [row_of(result["env_kwargs"], result) for result in results]
    note = f"Means, with 95% intervals over {'episodes' if alone else 'seeds'}"
    return {"run": args.run, "sweep": results}, [note, as_text(rows)], rows


def _scores(args: Namespace, path: Path, point: dict[str, Any]) -> list[tuple[int, Score]]:
    """The policy's, and then if they are asked for those of the checkpoints, with their steps."""
    policy = api.load(path, args.best, trust=args.trust)
    changes = settings_of(args, "backend") | {f"env_kwargs.{n}": x for n, x in point.items()}
    env, options = stored_task(path, policy.spec, args.env, args.trust, changes)
    measures = [text for given in args.measures for text in split_items(given)]
    if not (measures or args.env or path.is_file()):
        stored = Folder(path).read_settings()["options"]
        measures = [*stored.get("measures", ()), *{stored.get("monitor", "return")} - {"return"}]
    episodes, seed = coerce("episodes", args.episodes, Count), coerce("seed", args.seed, Natural)
    with scoring(env, options, episodes, seed, args.greedy, args.device, measures) as score:
        found, kept = [(0, score(policy))], Folder(path).checkpoints
        for steps in kept.steps() if args.checkpoints else ():
            found.append((steps, score(api.load(kept.path(steps), trust=args.trust))))
    return found


def _over_seeds(each: list[dict[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {"episodes": sum(one["episodes"] for one in each)}
    for name, interval in (("mean", "interval"), ("success_rate", "success_interval")):
        if all(name in one for one in each):
            estimate = mean_of([one[name] for one in each])
            data |= {name: estimate.mean, interval: estimate.interval}
    if "normalized" in each[0]:
        data["normalized"] = mean_of([one["normalized"] for one in each]).mean
    for name in each[0].get("measures", ()):
        found = mean_of([one["measures"][name]["mean"] for one in each])
        data.setdefault("measures", {})[name] = {"mean": found.mean, "interval": found.interval}
    return data | (
        {"train": _over_seeds([one["train"] for one in each])} if "train" in each[0] else {}
    )
