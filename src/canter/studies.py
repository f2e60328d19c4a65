"""The generalization study: train every arm on every seed, and score each on both splits."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

from canter.analysis.blind import best_blind
from canter.analysis.evaluation import scoring
from canter.analysis.generalization import draw, summarise, table
from canter.catalogue import name_of
from canter.config import Plan
from canter.core.code import remember
from canter.core.errors import SettingError, StorageError
from canter.core.parsing import Range, coerce
from canter.core.policy import policy_shapes
from canter.core.seeds import derive_seed
from canter.core.settings import Count
from canter.envs.sources import opened
from canter.io.files import Damaged, read_json, write_atomically, write_json
from canter.io.folder import Folder, fresh_path, require_vacant
from canter.jobs import Job
from canter.options import INCIDENTAL
from canter.run import Interrupted
from canter.sweeps import Arm, arms_of

Episodes = Annotated[int, Range(2)]  # one would have no interval
DESIGN, RESULTS, PLOT = "study.json", "results.json", "study.png"


@dataclass(frozen=True)
class Study:
    """`results` is what `results.json` holds: a row for each arm, and the blind floor."""

    path: Path
    results: dict[str, Any]

    @property
    def plot(self) -> Path:
        return self.path / PLOT

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return table(self.results)


def study(
    method: Any,
    env: str,
    *,
    levels: Any = None,
    regularisers: Any = None,
    seeds: int = 3,
    episodes: int = 1000,
    out: str | PathLike[str] | None = None,
    progress: bool = True,
    **settings: Any,
) -> Study:
    """Train on each count of `levels` with each of `regularisers`, and plot train against test.

    A regulariser is an add-on, a setting such as "dropout=0.1", several joined by "+", or "none".
    `settings` are as in `train`. If `out` holds this study, it goes on from where it stopped, and
    may gain seeds or arms.
    """
    arms = arms_of(method, env, levels, regularisers, settings)
    seeds, episodes = coerce("seeds", seeds, Count), coerce("episodes", episodes, Episodes)
    for arm in arms:
        _require_trainable(arm.plan)
    first = arms[0].plan
    place = out or first.out or fresh_path(f"study-{first.env_name}")
    numbers = range(first.options.seed, first.options.seed + seeds)
    return _conduct(Folder(Path(place)), arms, numbers, episodes, progress)


def is_study(path: Path) -> bool:
    return (path.expanduser() / DESIGN).is_file()


def resume_study(path: Path, changes: Mapping[str, Any], trust: bool, progress: bool) -> Study:
    root = Folder(path)
    design = read_json(root.path / DESIGN)
    try:
        stored = [(arm["levels"], arm["regulariser"], arm["plan"]) for arm in design["arms"]]
        seeds, episodes = design["seeds"], design["episodes"]
    except (KeyError, TypeError) as error:
        raise Damaged(root.path / DESIGN, f"it lacks {error}") from None
    arms = [Arm(n, label, Plan.from_json(plan, changes, trust)) for n, label, plan in stored]
    return _conduct(root, arms, seeds, episodes, progress)


def _conduct(
    root: Folder, arms: Sequence[Arm], seeds: Sequence[int], episodes: int, progress: bool
) -> Study:
    def say(line: str) -> None:
        if coerce("progress", progress, bool):
            print(line, file=sys.stderr, flush=True)

    first = arms[0].plan
    scores: dict[str, dict[int, Any]] = {arm.name: {} for arm in arms}
    about = {"method": name_of(type(first.agent)), "env": first.env_name}
    result = Study(root.path, summarise(about, [], None))
    with root.locked():
        _claim(root.path, arms, seeds, episodes)
        try:
            say("Finding the best blind policy")
            asked = {"episodes": episodes, **_essence(first.to_json(), "env_kwargs", "time_limit")}
            floor = _kept(root.path / "blind.json", asked, lambda: _blind(first, episodes))
            runs = [(seed, arm) for seed in seeds for arm in arms]  # a part is then a whole plot
            for index, (seed, arm) in enumerate(runs, 1):
                say(f"Run {index} of {len(runs)}: {arm.name}, seed {seed}")
                plan = replace(arm.plan.of_seed(seed), out=root.path / arm.name / f"seed-{seed}")
                scores[arm.name][seed] = _score(plan, episodes, progress)
                rows = [(a.levels, a.regulariser, scores[a.name]) for a in arms if scores[a.name]]
                result = Study(root.path, summarise(about, rows, floor))
                write_json(root.path / RESULTS, result.results)
                write_atomically(result.plot, draw(result.results))
        except KeyboardInterrupt:
            raise Interrupted(result) from None
    return result


def _score(plan: Plan, episodes: int, progress: bool) -> dict[str, Any]:
    def train_and_score() -> dict[str, Any]:
        job = Job(progress)
        for _ in job.continued(plan):
            pass
        options = plan.options.plain(None)
        seed = derive_seed(options.seed, "study")
        with scoring(plan.env, options, episodes, seed, device=options.device) as score:
            return score(job.runs[0].policy).to_json()

    assert plan.out is not None
    return _kept(plan.out / "score.json", {"episodes": episodes}, train_and_score)


def _blind(plan: Plan, episodes: int) -> dict[str, Any]:
    options = plan.options.plain(None, frame_stack=None)
    score, cycle = best_blind(plan.env, options, episodes)
    return score.to_json() | {"cycle": cycle.round(3).tolist()}


def _kept(path: Path, asked: Any, work: Callable[[], Any]) -> dict[str, Any]:
    """The result of `work`, which is done again only if what was asked has changed."""
    found = read_json(path) if path.exists() else {}
    if found.get("asked") != asked:
        found = {"score": work(), "asked": asked}
        write_json(path, found)
    return found["score"]


def _claim(path: Path, arms: Sequence[Arm], seeds: Sequence[int], episodes: int) -> None:
    """Write the design, unless that would mix runs of other settings into the study."""
    if not is_study(path):
        require_vacant(path)
        for name in {RESULTS, PLOT, "blind.json"} & {file.name for file in path.iterdir()}:
            raise StorageError(f"{path / name} would be overwritten. Choose another folder.")
    plans = [arm.plan.to_json() for arm in arms]
    for arm, plan in zip(arms, plans, strict=True):
        for run in (path / arm.name).glob("seed-*/run.json"):
            before, now = _essence(Folder(run.parent).read_settings()), _essence(plan)
            now["num_envs"] = now["num_envs"] or before["num_envs"]  # a run stores the count it got
            for name in (name for name in now if now[name] != before.get(name, now[name])):
                raise SettingError(
                    f"{run.parent} was trained with {name}={before.get(name)}, not {now[name]}. "
                    "Use the same settings, or another folder."
                )
    remember(plans)
    entries = [
        {"levels": arm.levels, "regulariser": arm.regulariser, "plan": plan}
        for arm, plan in zip(arms, plans, strict=True)
    ]
    write_json(path / DESIGN, {"seeds": list(seeds), "episodes": episodes, "arms": entries})


def _essence(plan: Mapping[str, Any], *only: str) -> dict[str, Any]:
    """The settings that decide what a run learns, as they read back from a file."""
    own = {n: x for n, x in (plan["agent"] | plan["options"]).items() if n not in INCIDENTAL}
    settings = {name: plan[name] for name in ("method", "env", "addons")} | own
    kept = {name: x for name, x in settings.items() if not only or name in ("env", *only)}
    return json.loads(json.dumps(kept))


def _require_trainable(plan: Plan) -> None:
    """Find a bad setting now, and not when its arm's turn comes."""
    plan.with_evaluation()
    with opened(plan.env, plan.options.plain(1), 1, 0) as env:
        stack = getattr(env, "stack", plan.options.frame_stack or 1)
        spec = plan.agent.spec(env.observation_space, env.action_space, stack=stack)
    plan.agent.check(spec)
    policy_shapes(plan.agent, plan.addons, spec)
