"""What each command does. Each returns its JSON object, its text and its exit status."""

import shlex
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

import canter.api as api
from canter.analysis.checking import check_env
from canter.analysis.evaluation import Evaluator, Score, mean_interval
from canter.catalogue import ADDONS, METHODS
from canter.config import Options, flatten, stored_env, with_env_kwargs
from canter.core.code import CODE
from canter.core.env import HostEnv
from canter.core.errors import SettingError, unknown
from canter.core.parsing import coerce, literal, plain_name
from canter.core.seeds import derive_seed
from canter.core.settings import Count, Natural
from canter.envs.builtin import BUILTINS
from canter.envs.sources import EnvOptions, opened
from canter.io.folder import Folder
from canter.presets import presets
from canter.run import Interrupted, Run, Runs

Result = tuple[dict[str, Any], str, int]


def settings_of(args: Namespace, *flags: str) -> dict[str, Any]:
    """Settings stay text, for their declared types to read. An environment's have no such types."""
    settings = {}
    for pair in args.set:
        name, equals, value = pair.partition("=")
        if not equals:
            raise SettingError(f"--set takes NAME=VALUE, as in --set gamma=0.98, not {pair!r}.")
        (name,) = flatten({name: value})
        settings[name] = literal(value) if name.startswith("env_kwargs.") else value
    given = {flag: getattr(args, flag) for flag in flags if getattr(args, flag) is not None}
    for name in given.keys() & settings.keys():
        raise SettingError(f"{name} is set twice, by its flag and by --set. Keep one.")
    return settings | given


def train(args: Namespace) -> Result:
    flags = "steps num_envs seed seeds out backend device addons config method env"
    return _trained(lambda: api.train(**settings_of(args, *flags.split())))


def resume(args: Namespace) -> Result:
    return _trained(
        lambda: api.resume(args.run, trust=args.trust, **settings_of(args, "steps", "env"))
    )


def _trained(work: Callable[[], Run | Runs]) -> Result:
    try:
        result, stopped = work(), False
    except Interrupted as stop:
        result, stopped = stop.run, True
    runs = [result] if isinstance(result, Run) else list(result)
    fields = "seed runner device steps seconds compile_seconds steps_per_second"
    each: list[dict[str, Any]] = [
        {"out": str(run.path), **{name: getattr(run, name) for name in fields.split()}}
        | {"return_mean": [{}, *run.metrics][-1].get("return_mean")}
        for run in runs
    ]
    data = each[-1] | {"out": str(result.path), "interrupted": stopped}
    if isinstance(result, Runs):
        if runs[0].runner == "host":  # these ran one after another
            data |= {
                name: sum(one[name] for one in each) for name in ("seconds", "compile_seconds")
            }
        data = {name: x for name, x in data.items() if name not in ("seed", "return_mean")}
        data["runs"] = each
    here = Path.cwd()
    path = result.path.relative_to(here) if result.path.is_relative_to(here) else result.path
    text = (
        f"{'Stopped at' if stopped else 'Trained to'} {data['steps']:,} steps on the "
        f"{data['runner']} runner, in {data['seconds']:.1f} s "
        f"({data['compile_seconds']:.1f} s of it compiling).\n"
        f"Saved in {path}. Next: canter {'resume' if stopped else 'eval'} {shlex.quote(str(path))}"
    )
    return data, text, 130 if stopped else 0


def evaluate(args: Namespace) -> Result:
    root = Folder(Path(args.run))
    if root.path.is_file():
        return _evaluate_one(args, root.path, {})
    results = [_evaluate_one(args, one.path, one.read_settings()) for one in root.members()]
    if root.is_run():
        return results[0]
    means = np.array([data["mean"] for data, _, _ in results])
    low, high = interval = mean_interval(means)
    each = [data for data, _, _ in results]
    data = {"mean": means.mean(), "interval": interval, "actions": each[0]["actions"]}
    data |= {"episodes": sum(one["episodes"] for one in each), "runs": each}
    lines = [f"{Path(one['run']).name}: {text}" for one, text, _ in results]
    lines.append(f"Over seeds: {means.mean():.6g} (95% interval {low:.6g} to {high:.6g})")
    return data, "\n".join(lines), 0


def _evaluate_one(args: Namespace, path: Path, stored: dict[str, Any]) -> Result:
    policy = api.load(path, args.best, trust=args.trust)
    env = args.env or stored_env(stored, args.trust)
    if env is None:
        raise SettingError(f"{path} names no environment. Give one with --env.")
    kept = {"frame_stack": policy.spec.stack}
    if stored and (not args.env or stored["env"] in (env, {CODE: env})):  # made as in training
        names = ("backend", "env_kwargs", "wrappers", "time_limit", "step_timeout")
        kept |= {name: stored["options"][name] for name in names}
    changes = with_env_kwargs(settings_of(args, "backend"), kept, args.trust)
    options = EnvOptions.from_json(kept, args.trust, changes)
    episodes, seed = coerce("episodes", args.episodes, Count), coerce("seed", args.seed, Natural)
    with opened(env, options, min(episodes, 8), derive_seed(seed, "evaluation")) as ready:
        score = Evaluator(ready, episodes, seed, not args.sample)
        last = score(policy)
        data, lines = {"run": str(path), **_score_json(last)}, [f"Mean return {last}"]
        if args.checkpoints:
            kept_files, data["checkpoints"] = Folder(path).checkpoints, []
            for steps in kept_files.steps():
                then = score(api.load(kept_files.path(steps), trust=args.trust))
                data["checkpoints"].append({"steps": steps, **_score_json(then)})
                lines.append(f"At {steps:,} steps: {then}")
    return data, "\n".join(lines), 0


def _score_json(score: Score) -> dict[str, Any]:
    actions = "greedy" if score.deterministic else "sampled"
    return {
        "mean": score.mean,
        "interval": score.interval,
        "episodes": score.episodes,
        "actions": actions,
    }


def catalogue(args: Namespace) -> Result:
    def about(cls: Any) -> dict[str, Any]:
        return {"summary": (cls.__doc__ or "").split("\n")[0], "settings": cls().to_json()}

    methods = {name: about(cls) | {"presets": presets(name)} for name, cls in METHODS.items()}
    addons = {name: about(cls) for name, cls in ADDONS.items()}
    if args.name is not None:
        if (name := plain_name(args.name)) not in methods | addons:
            raise unknown("method or add-on", args.name, methods | addons)
        entry = (methods | addons)[name]
        sections = {f"{name}: {entry['summary']}": entry["settings"]}
        if name in methods:
            sections["Settings of any run:"] = Options().to_json()
            sections |= {f"Preset for {env}:": preset for env, preset in entry["presets"].items()}
        return {name: entry}, _table(sections), 0
    envs = {
        name: {
            "summary": (builtin.maker.__doc__ or "").split("\n")[0].partition(" State:")[0],
            "time_limit": builtin.time_limit,
            "solved": builtin.solved,
            "presets": [method for method, entry in methods.items() if name in entry["presets"]],
        }
        for name, builtin in BUILTINS.items()
    }
    data = {"methods": methods, "addons": addons, "envs": envs}
    titles = "Methods:", "Add-ons:", "Built-in environments (any Gymnasium id works too):"
    summaries = ({name: entry["summary"] for name, entry in part.items()} for part in data.values())
    return data, _table(dict(zip(titles, summaries, strict=True))), 0


def _table(sections: dict[str, dict[str, Any]]) -> str:
    return "\n\n".join(
        "\n".join([title, *(f"  {name:<25} {value}" for name, value in rows.items())])
        for title, rows in sections.items()
    )


def check(args: Namespace) -> Result:
    options = EnvOptions(**{"backend": "gymnasium", **with_env_kwargs(settings_of(args))})
    with opened(args.env, options, 1, 0) as envs:
        if not isinstance(envs, HostEnv):
            raise SettingError("check steps an environment on the host. Leave out backend.")
        found = check_env(envs, coerce("steps", args.steps, Count))
    suited = []
    for name, method in METHODS.items():
        with suppress(SettingError):
            method().check(found.spec)
            suited.append(name)
    spaces = {"observation_space": found.spec.obs.space, "action_space": found.spec.actions.space}
    data: dict[str, Any] = {name: " ".join(str(space).split()) for name, space in spaces.items()}
    lines = [f"{name}: {space}" for name, space in data.items()]
    lines += [f"Methods that fit: {', '.join(suited)}", *(f"Note: {note}" for note in found.notes)]
    data |= {"ok": not found.problems, "problems": found.problems, "notes": found.notes}
    data |= {"methods": suited, "steps": found.steps, "episodes": found.episodes}
    if found.problems:
        return data | {"error": " ".join(found.problems)}, "\n".join(lines), 2
    lines.append(f"No faults in {found.steps:,} random steps and {found.episodes} episodes.")
    return data, "\n".join(lines), 0


COMMANDS = {"train": train, "resume": resume, "eval": evaluate, "list": catalogue, "check": check}
