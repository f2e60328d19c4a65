"""The commands that work on trained policies and run folders."""

import sys
from argparse import Namespace
from typing import Any

import canter.api as api
import canter.worlds.modelling as worlds
from canter.cli.arguments import Result, from_here, settings_of
from canter.core.errors import SettingError
from canter.reports.writing import report as write_report
from canter.run import Interrupted


def export(args: Namespace) -> Result:
    def line(side: str, port: dict[str, Any]) -> str:
        shape = ", ".join(map(str, ["batch", *port["shape"]]))
        return f"  {side:<6}  {port['name']}: {port['dtype']} [{shape}]"

    about = api.export(args.run, args.file, args.stochastic, best=args.best, trust=args.trust)
    ports = [line(side, port) for side in ("input", "output") for port in about[f"{side}s"]]
    difference = f"{about['largest_difference']:.2g}"
    done = f"Wrote {args.file}. Under onnxruntime it is within {difference} of the policy."
    return about, "\n".join([done, *ports]), 0


def play(args: Namespace) -> Result:
    flags = "env out episodes steps seed fps keys plot backend"
    shared = {"keyboard": args.keyboard, "deterministic": args.greedy, "trust": args.trust}
    episodes = api.play(args.source, best=args.best, **shared, **settings_of(args, *flags.split()))
    returns = [sum(episode.rewards) for episode in episodes if episode.ended]
    mean = sum(returns) / len(returns) if returns else None
    lines = [f"Mean return {mean:.6g} over {len(returns)} whole episodes."] if returns else []
    lines += [f"Wrote {file}." for file in (args.out, args.plot) if file]
    data = {"out": args.out, "mean": mean, "episodes": [episode.to_json() for episode in episodes]}
    return data, "\n".join(lines), 0


def ope(args: Namespace) -> Result:
    if not args.data:
        raise SettingError("ope needs a log. Give one with --data FILE.")
    settings = settings_of(args, "data", "gamma")
    names = [name for name in settings if name.startswith("columns.")]
    columns = {name.removeprefix("columns."): settings.pop(name) for name in names}
    how = {"best": args.best, "trust": args.trust, "held_out": args.held_out}
    settings = {"deterministic": not args.sample, **how, **settings}
    found = api.ope(args.run, columns=columns, **settings)
    return found.to_json(), str(found), 0


def record(args: Namespace) -> Result:
    flags = "env out episodes steps seed epsilon noise_std backend"
    how = {"best": args.best, "trust": args.trust, "deterministic": args.greedy}
    found = api.record(args.source, **how | settings_of(args, *flags.split()))
    lines = [
        f"Wrote {found.steps:,} steps in {found.episodes:,} episodes to {args.out}. "
        f"Their mean return is {found.mean_return:.6g}."
    ]
    if not found.has_probabilities:
        lines.append("Greedy continuous actions have no action_prob. Use --noise-std or --sample.")
    names = "steps", "episodes", "mean_return", "has_probabilities"
    return {"out": args.out} | {n: getattr(found, n) for n in names}, "\n".join(lines), 0


def model(args: Namespace) -> Result:
    settings = settings_of(args, "env", "steps", "seed", "out", "data")
    try:
        found = worlds.model(args.kind, trust=args.trust, **settings)
    except Interrupted as stop:
        return {"out": str(stop.run.path), "interrupted": True}, str(stop), 130
    data = {"out": str(found.path), "picture": str(found.picture), **found.scores}
    return data, f"{found}\nThe picture is {from_here(found.picture)}.", 0


def report(args: Namespace) -> Result:
    names = "out figures metric minimize clips trust"
    found = write_report(*args.runs, **{name: getattr(args, name) for name in names.split()})
    for name, cause in found.skipped.items():
        print(f"canter: skipped {name}. {cause}", file=sys.stderr)
    data = {"out": str(found.path), "figures": list(map(str, found.figures)), "runs": found.runs}
    beside = f", with its figures in {from_here(found.figures[0].parent)}" if found.figures else ""
    text = (
        f"Wrote {from_here(found.path)}{beside}. Runs: {found.runs}; skipped: {len(found.skipped)}."
    )
    return data | {"tasks": found.tasks, "skipped": found.skipped}, text, 0
