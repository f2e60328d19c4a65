"""What each command does. Each returns its JSON object, its text and its exit status."""

import shlex
from argparse import Namespace
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import canter.api as api
import canter.studies as studies
from canter.agents.worlds import World
from canter.analysis.checking import check_env
from canter.catalogue import ADDONS, METHODS, MODELS
from canter.cli import tools
from canter.cli.arguments import Result, from_here, pairs_of, settings_of
from canter.cli.evaluation import evaluate
from canter.config import with_env_kwargs
from canter.core.env import HostEnv
from canter.core.errors import SettingError, unknown
from canter.core.parsing import coerce, plain_name
from canter.core.settings import Count
from canter.envs import procgen
from canter.envs.builtin import BUILTINS
from canter.envs.options import EnvOptions
from canter.envs.sources import opened
from canter.options import Options
from canter.presets import presets
from canter.run import Interrupted, Run, Runs
from canter.tuning import search

SCORES = "eval_", "ope_", "validation_"
STOPS = {
    "target": "at its target (to go on, resume with another stop_at)",
    "plateau": "on a plateau (to go on, resume with more patience)",
}


def train(args: Namespace) -> Result:
    flags = "steps num_envs seed seeds out backend device addons config preset method env data"
    flags += " actors address"
    return _trained(lambda: api.train(**settings_of(args, *flags.split())))


def study(args: Namespace) -> Result:
    flags = "levels regularisers seeds steps episodes out addons method env"
    return _trained(lambda: studies.study(**settings_of(args, *flags.split())))


def tune(args: Namespace) -> Result:
    flags = "method env space trials seeds steps out addons config data"
    settings = settings_of(args, *flags.split())
    if args.search:
        if args.space:
            raise SettingError("Give the space with --search or with --space, not both.")
        settings["space"] = dict(pairs_of("--search", args.search, "'gamma=uniform(0.9,1)'"))
    return _trained(lambda: search.tune(**settings))


def resume(args: Namespace) -> Result:
    return _trained(
        lambda: api.resume(args.run, trust=args.trust, **settings_of(args, "steps", "env", "data"))
    )


def _trained(work: Callable[[], Run | Runs | studies.Study | search.Search]) -> Result:
    try:
        result, stopped = work(), False
    except Interrupted as stop:
        result, stopped = stop.run, True
    path = from_here(result.path)
    onward = f"Next: canter {'resume' if stopped else 'eval'} {shlex.quote(str(path))}"
    if isinstance(result, search.Search):
        config = None if stopped else str(result.config)
        found = {"config": config, "best": result.best, "trials": result.trials}
        use = f"Next: canter train --config {shlex.quote(str(path / result.config.name))}"
        data: dict[str, Any] = {"out": str(result.path), "interrupted": stopped, **found}
        return data, f"{result}\n{f'Stopped. {onward}' if stopped else use}", 130 if stopped else 0
    if isinstance(result, studies.Study):
        data = {"out": str(result.path), "interrupted": stopped, **result.results}
        last = f"Stopped. {onward}" if stopped else f"The plot is {path / result.plot.name}."
        return data, f"{result}\n{last}".strip(), 130 if stopped else 0
    runs = [result] if isinstance(result, Run) else list(result)
    fields = "seed runner device steps seconds compile_seconds steps_per_second stopped"
    each: list[dict[str, Any]] = [
        {"out": str(run.path), **{name: getattr(run, name) for name in fields.split()}}
        | {"parameters": run.policy.parameters}
        | {"return_mean": [{}, *run.metrics][-1].get("return_mean")}
        | _last_evaluation(run)
        | ({"data": run.log} if run.log else {})
        for run in runs
    ]
    data = each[-1] | {"out": str(result.path), "interrupted": stopped}
    if isinstance(result, Runs):
        shared = "out interrupted runner device steps steps_per_second parameters"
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
        *(
            f"Seed {one['seed']} stopped at {one['steps']:,} steps, {STOPS[one['stopped']]}."
            for one in each
            if one["stopped"]
        ),
        *(
            f"Seed {one['seed']} repeats {one['validation_accuracy']:.1%} of held-out actions."
            for one in each
            if "validation_accuracy" in one
        ),
    ]
    if data["runner"] == "offline" and not stopped:
        onward = f"Next: canter ope {shlex.quote(str(from_here(runs[0].path)))} --data FILE"
    if isinstance(runs[0].policy.pure.model, World) and not stopped:
        onward = f"Next: canter model {shlex.quote(str(from_here(runs[0].path)))}"
    lines.append(f"Saved in {path}. {onward}")
    return data, "\n".join(lines), 130 if stopped else 0


def _last_evaluation(run: Run) -> dict[str, float]:
    """That of the final policy, if there is one."""
    return {name: x for name, x in [{}, *run.metrics][-1].items() if name.startswith(SCORES)}


def catalogue(args: Namespace) -> Result:
    def about(cls: Any) -> dict[str, Any]:
        return {"summary": (cls.__doc__ or "").split("\n")[0], "settings": cls().to_json()}

    methods = {
        name: about(cls) | {"presets": presets(name), "search_space": cls.search_space}
        for name, cls in METHODS.items()
    }
    addons = {name: about(cls) for name, cls in ADDONS.items()}
    models = {name: about(cls) for name, cls in MODELS.items()}
    if args.name is not None:
        if (name := plain_name(args.name)) not in (known := methods | models | addons):
            raise unknown("method or add-on", args.name, known)
        entry = known[name]
        sections = {f"{name}: {entry['summary']}": entry["settings"]}
        if name in methods:
            sections["Settings of any run:"] = Options().to_json()
            sections["What tune searches:"] = entry["search_space"]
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
    titles: tuple[str, ...] = "Methods:", "Models of the world:", "Add-ons:"
    titles += ("Built-in environments (any Gymnasium id works too):",)
    data = {"methods": methods, "models": models, "addons": addons, "envs": envs}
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
            suited += [] if method.offline else [name]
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
    "ope": tools.ope,
    "record": tools.record,
    "model": tools.model,
    "export": tools.export,
    "play": tools.play,
    "tune": tune,
    "report": tools.report,
    "list": catalogue,
    "check": check,
}
