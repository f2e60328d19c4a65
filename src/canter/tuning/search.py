"""A search in a folder: its trials, its winner's fresh scores, and the winner as a config file."""

import json
import statistics
import sys
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from canter.analysis.statistics import mean_of
from canter.config import Plan, flat_settings, flatten, given_settings
from canter.core.code import remember
from canter.core.errors import CanterError, Diverged, SettingError, StorageError
from canter.core.interrupts import Interrupts
from canter.core.parsing import coerce
from canter.core.settings import Count, Settings
from canter.io.config_file import read_config, write_config
from canter.io.files import Damaged, read_json, write_json
from canter.io.folder import Folder, fresh_path, require_vacant
from canter.options import INCIDENTAL, Options
from canter.run import Interrupted
from canter.tuning.bench import Bench
from canter.tuning.spaces import dimensions_of
from canter.tuning.trials import Record, Trials

STATE, WINNER = "search.json", "best.yaml"
MAY_CHANGE = INCIDENTAL - {"seed", "eval_every", "eval_episodes"}  # when a search goes on
MAY_CHANGE |= {"trials", "fresh_seeds", "prune"}


class Design(Settings):
    space: dict[str, Any] = field(default_factory=dict)
    trials: Count = 32
    seeds_each: Count = 3
    fresh_seeds: Count = 5
    prune: bool = True


@dataclass(frozen=True)
class Search:
    """`trials` has a record of each. `best` is None until all have run."""

    path: Path
    trials: list[Record]
    best: dict[str, Any] | None = None

    @property
    def config(self) -> Path:
        """The winner's settings, for `config=` or `--config`."""
        return self.path / WINNER

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        states = [record["state"] for record in self.trials]
        counts = ", ".join(f"{states.count(state)} {state}" for state in sorted(set(states)))
        lines, best = [f"{len(states)} trials: {counts or 'none yet'}."], self.best
        if best:
            low, high = best["interval"]
            lines += [
                f"Best is trial {best['trial']}: {_listed(best['settings'])}",
                f"Its {best['measure']} is {best['mean']:.6g} (95% interval {low:.6g} to "
                f"{high:.6g}) on {len(best['seeds'])} fresh seeds, and was "
                f"{best['search_score']:.6g} in the search.",
            ]
        return "\n".join(lines)


def tune(
    method: Any = None,
    env: Any = None,
    *,
    space: Mapping[str, Any] | str | PathLike[str] | None = None,
    trials: int = 32,
    seeds: int | None = None,
    fresh_seeds: int = 5,
    prune: bool = True,
    out: str | PathLike[str] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Search:
    """Search a `space` of settings, each trial on 3 `seeds`, then score the winner on fresh ones.

    `settings` are as in `train`. The default space is the method's own, less what they set. If
    `out` holds this search, it goes on from where it stopped.
    """
    plan = Plan.resolve(method, env, {**settings, "out": out})
    if plan.env is None:
        raise SettingError("No environment was given. Pass an id such as CartPole-v1.")
    plan.require_teacher()
    if space is None:
        fixed = {name for layer in given_settings(settings) for name in layer}
        space = {name: x for name, x in plan.agent.search_space.items() if name not in fixed}
    else:
        space = flatten(space if isinstance(space, Mapping) else read_config(Path(space)))
        for name in space.keys() & flatten(settings).keys():
            raise SettingError(f"{name} is both set and searched. Keep one.")
    seeds = coerce("seeds", seeds, Count | None) or plan.options.seeds or Design.seeds_each
    design = Design(
        space=space, trials=trials, seeds_each=seeds, fresh_seeds=fresh_seeds, prune=prune
    )
    return _conduct(plan.out, plan.of_seed(plan.options.seed), design, progress)


def is_search(path: Path) -> bool:
    return (path.expanduser() / STATE).is_file()


def resume_search(path: Path, changes: Mapping[str, Any], trust: bool, progress: bool) -> Search:
    state, changes = _read_state(path.expanduser()), flatten(changes)
    own = {name: changes.pop(name) for name in Design.hints() if name in changes}
    design = Design.from_json(state["design"], trust, own)
    return _conduct(path, Plan.from_json(state["plan"], changes, trust), design, progress)


def _conduct(place: Path | None, plan: Plan, design: Design, progress: bool) -> Search:
    def say(line: str) -> None:
        if progress:
            print(line, file=sys.stderr, flush=True)

    progress, first = coerce("progress", progress, bool), plan.options.seed
    dimensions, seeds = dimensions_of(design.space, plan), range(first, first + design.seeds_each)
    state: dict[str, Any] = {"plan": plan.to_json(), "design": design.to_json(), "trials": []}
    interrupts = Interrupts()
    with interrupts.watching(), Bench(interrupts) as bench, ExitStack() as lock:
        if not (place and is_search(place)):
            Trials(plan, dimensions, seeds, design.prune, []).try_out(bench)
        root = Folder(place or fresh_path(f"tune-{plan.env_name}"))
        lock.enter_context(root.locked())
        state = _claimed(root.path, state)
        records: list[Record] = state["trials"]
        trials = Trials(plan, dimensions, seeds, design.prune, records)
        try:
            while len(records) < design.trials:
                record = trials.run(len(records), bench)
                record["settings"] = Design(space=trials.settings(record)).to_json()["space"]
                with interrupts:
                    records.append(record)
                    write_json(root.path / STATE, state)
                say(_line(record, design.trials))
            winner = _winner(records, plan.options.sign)
            best = plan.changed(trials.settings(winner))
            fresh = list(range(seeds.stop, seeds.stop + design.fresh_seeds))
            scored = state.get("best") or {}
            if (scored.get("trial"), scored.get("seeds")) != (winner["trial"], fresh):
                say(f"Scoring trial {winner['trial']} on {len(fresh)} fresh seeds")
                state["best"] = _rescored(winner, best, fresh, bench)
            write_config(root.path / WINNER, _as_config(best))
            write_json(root.path / STATE, state)
        except KeyboardInterrupt:
            raise Interrupted(Search(root.path, records)) from None
    return Search(root.path, records, state["best"])


def _claimed(path: Path, state: dict[str, Any]) -> dict[str, Any]:
    """The state to go on from, unless that would mix trials of other settings into the search."""
    if is_search(path):
        stored = _read_state(path)
        before, now = (flat_settings(one["plan"]) | one["design"] for one in (stored, state))
        now = json.loads(json.dumps(now))
        for name in sorted((before.keys() | now.keys()) - MAY_CHANGE):
            if before.get(name) != now.get(name) and (name in before or "." in name):
                raise SettingError(
                    f"The search in {path} has {name}={before.get(name)}, not {now.get(name)}. "
                    "Use the same settings, or another folder."
                )
        state = stored | state | {"trials": stored["trials"]}
    else:
        require_vacant(path)
        if (path / WINNER).exists():
            raise StorageError(f"{path / WINNER} would be overwritten. Choose another folder.")
    remember(state)
    write_json(path / STATE, state)
    return state


def _read_state(path: Path) -> dict[str, Any]:
    state = read_json(path / STATE)
    for key in {"plan", "design", "trials"} - state.keys():
        raise Damaged(path / STATE, f"it has no {key!r}")
    return state


def _winner(records: list[Record], sign: int) -> Record:
    """Of equal scores, the one that was reached sooner wins."""
    finished = [record for record in records if record["state"] == "finished"]
    if not finished:
        raise CanterError("Every trial diverged or was refused. Search a narrower space.")
    return max(
        finished, key=lambda r: (sign * r["scores"][-1], sign * statistics.fmean(r["scores"]))
    )


def _rescored(winner: Record, plan: Plan, seeds: list[int], bench: Bench) -> dict[str, Any]:
    plan, scores = plan.with_evaluation(), list[float]()
    for seed in seeds:
        with suppress(Diverged):
            scores += bench.scores(plan, seed, [1], "fresh seeds")
    if len(scores) < len(seeds):
        raise CanterError(
            f"Trial {winner['trial']} won, but diverged on {len(seeds) - len(scores)} of "
            f"{len(seeds)} fresh seeds. Search a narrower space, or with more seeds."
        )
    found = mean_of(scores)
    return {
        "trial": winner["trial"],
        "settings": winner["settings"],
        "measure": plan.options.monitor,
        "search_score": winner["scores"][-1],
        "seeds": seeds,
        "scores": scores,
        "mean": found.mean,
        "interval": list(found.interval),
    }


def _as_config(plan: Plan) -> dict[str, Any]:
    """All that differs from the defaults, so that no later change of a preset can alter it."""
    usual = Plan(type(plan.agent)(), tuple(type(a)() for a in plan.addons), None, Options())
    mine, defaults = (flat_settings(one.to_json()) for one in (plan, usual))
    differing = {n: x for n, x in mine.items() if n not in defaults or x != defaults[n]}
    addons = {"addons": mine["addons"]} if plan.addons else {}
    return {"method": mine["method"], "env": mine["env"], "preset": False, **addons, **differing}


def _line(record: Record, total: int) -> str:
    score = f" at {record['scores'][-1]:.6g}" if record["scores"] else ""
    cause = f" ({record['error']})" if "error" in record else ""
    place = f"Trial {record['trial']} ({record['trial'] + 1} of {total})"
    return f"{place} {record['state']}{score}{cause}: {_listed(record['settings'])}"


def _listed(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in settings.items())
