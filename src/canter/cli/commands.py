"""What each command does. Each returns its JSON object, its text and its exit status."""

import shlex
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import canter.api as api
import canter.studies as studies
from canter.analysis.checking import check_env
from canter.analysis.evaluation import scoring
from canter.analysis.statistics import mean_of
from canter.catalogue import ADDONS, METHODS
from canter.config import Options, flatten, stored_env, with_env_kwargs
from canter.core.code import CODE
from canter.core.env import HostEnv
from canter.core.errors import SettingError, unknown
from canter.core.parsing import coerce, literal, plain_name
from canter.core.settings import Count, Natural
from canter.envs import procgen
from canter.envs.builtin import BUILTINS
from canter.envs.protocols import as_in_training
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
    flags = "steps num_envs seed seeds out backend device addons config preset method env"
    return _trained(lambda: api.train(**settings_of(args, *flags.split())))


def study(args: Namespace) -> Result:
    flags = "levels regularisers seeds steps episodes out addons method env"
    return _trained(lambda: studies.study(**settings_of(args, *flags.split())))


def resume(args: Namespace) -> Result:
    return _trained(
        lambda: api.resume(args.run, trust=args.trust, **settings_of(args, "steps", "env"))
    )


def _trained(work: Callable[[], Run | Runs | studies.Study]) -> Result:
    try:
        result, stopped = work(), False
    except Interrupted as stop:
        result, stopped = stop.run, True
    here = Path.cwd()
    path = result.path.relative_to(here) if result.path.is_relative_to(here) else result.path
    onward = f"Next: canter {'resume' if stopped else 'eval'} {shlex.quote(str(path))}"
    if isinstance(result, studies.Study):
        data = {"out": str(result.path), "interrupted": stopped, **result.results}
        last = f"Stopped. {onward}" if stopped else f"The plot is {path / result.plot.name}."
        return data, f"{result}\n{last}".strip(), 130 if stopped else 0
    runs = [result] if isinstance(result, Run) else list(result)
    fields = "seed runner device steps seconds compile_seconds steps_per_second"
    each: list[dict[str, Any]] = [
        {"out": str(run.path), **{name: getattr(run, name) for name in fields.split()}}
        | {"return_mean": [{}, *run.metrics][-1].get("return_mean")}
        | _last_evaluation(run)
        for run in runs
    ]
    data = each[-1] | {"out": str(result.path), "interrupted": stopped}
    if isinstance(result, Runs):
        shared = "out interrupted runner device steps steps_per_second"
        data = {name: data[name] for name in shared.split()} | {"runs": each}
        data |= {"seconds": result.seconds, "compile_seconds": result.compile_seconds}
    lines = [
        f"{'Stopped at' if stopped else 'Trained to'} {data['steps']:,} steps on the "
        f"{data['runner']} runner, in {data['seconds']:.1f} s "
        f"({data['compile_seconds']:.1f} s of it compiling).",
        *(
            f"Seed {one['seed']} succeeds on {one['eval_train_success']:.1%} of training levels "
            f"and {one['eval_success']:.1%} of unseen ones ({one['eval_episodes']} episodes each)."
            for one in each
            if "eval_train_success" in one
        ),
        f"Saved in {path}. {onward}",
    ]
    return data, "\n".join(lines), 130 if stopped else 0


def _last_evaluation(run: Run) -> dict[str, float]:
    """That of the final policy, if there is one."""
    return {name: x for name, x in [{}, *run.metrics][-1].items() if name.startswith("eval_")}


def evaluate(args: Namespace) -> Result:
    root = Folder(Path(args.run))
    if root.path.is_file():
        return _evaluate_one(args, root.path, {})
    results = [_evaluate_one(args, one.path, one.read_settings()) for one in root.members()]
    if root.is_run():
        return results[0]
    each = [data for data, _, _ in results]
    data = _over_seeds(each) | {"actions": each[0]["actions"], "runs": each}
    lines = [f"{Path(one['run']).name}: {text}" for one, text, _ in results]
    low, high = data["interval"]
    lines.append(f"Over seeds: {data['mean']:.6g} (95% interval {low:.6g} to {high:.6g})")
    return data, "\n".join(lines), 0


def _over_seeds(each: list[dict[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {"episodes": sum(one["episodes"] for one in each)}
    for name, interval in (("mean", "interval"), ("success_rate", "success_interval")):
        if all(name in one for one in each):
            estimate = mean_of([one[name] for one in each])
            data |= {name: estimate.mean, interval: estimate.interval}
    if "normalized" in each[0]:
        data["normalized"] = mean_of([one["normalized"] for one in each]).mean
    return data | (
        {"train": _over_seeds([one["train"] for one in each])} if "train" in each[0] else {}
    )


def _evaluate_one(args: Namespace, path: Path, stored: dict[str, Any]) -> Result:
    policy = api.load(path, args.best, trust=args.trust)
    env = args.env or stored_env(stored, args.trust)
    if env is None:
        raise SettingError(f"{path} names no environment. Give one with --env.")
    kept = {"frame_stack": policy.spec.stack, "env_kwargs": as_in_training(policy.spec.origin, env)}
    if stored and (not args.env or stored["env"] in (env, {CODE: env})):  # made as in training
        names = ("backend", "env_kwargs", "wrappers", "time_limit", "step_timeout")
        kept |= {name: stored["options"][name] for name in names}
    changes = with_env_kwargs(settings_of(args, "backend"), kept, args.trust)
    options = EnvOptions.from_json(kept, args.trust, changes)
    episodes, seed = coerce("episodes", args.episodes, Count), coerce("seed", args.seed, Natural)
    with scoring(env, options, episodes, seed, args.greedy, args.device) as score:
        last = score(policy)
        data, lines = {"run": str(path), **last.to_json()}, [f"Mean return {last}"]
        if args.checkpoints:
            kept_files, data["checkpoints"] = Folder(path).checkpoints, []
            for steps in kept_files.steps():
                then = score(api.load(kept_files.path(steps), trust=args.trust))
                data["checkpoints"].append({"steps": steps, **then.to_json()})
                lines.append(f"At {steps:,} steps: {then}")
    return data, "\n".join(lines), 0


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
    titles = "Methods:", "Add-ons:", "Built-in environments (any Gymnasium id works too):"
    data = {"methods": methods, "addons": addons, "envs": envs}
    summaries = ({name: entry["summary"] for name, entry in part.items()} for part in data.values())
    games = {
        "Procgen": f"GAMEEasy-v0 or GAMEHard-v0, with GAME one of {', '.join(procgen.RANGES)}",
        "Atari": "ALE/GAME-v5, as in ALE/Pong-v5",
    }
    text = _table(dict(zip(titles, summaries, strict=True)) | {"With their extras:": games})
    return data | {"procgen": procgen.NAMES}, text, 0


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


COMMANDS = {
    "train": train,
    "study": study,
    "resume": resume,
    "eval": evaluate,
    "list": catalogue,
    "check": check,
}
