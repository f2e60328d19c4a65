"""Training, loading, scoring, recording, exporting and watching."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

from canter.agents.worlds import World
from canter.analysis.evaluation import scoring
from canter.analysis.scores import Score
from canter.analysis.sweep import Sweep, points_of
from canter.config import Plan, flat_settings, flatten, is_id
from canter.core.env import Env, HostEnv
from canter.core.errors import SettingError
from canter.core.parsing import coerce, listed
from canter.core.policy import Policy
from canter.core.settings import Count, Natural
from canter.envs.options import EnvOptions
from canter.envs.protocols import as_in_training
from canter.envs.sources import open_env
from canter.io.folder import Folder
from canter.jobs import Job
from canter.judging.judge import Judge, Judging
from canter.judging.valuation import Valuation
from canter.logs.columns import Missing
from canter.logs.log import USUAL_MEMORY, Log, read_log
from canter.logs.recording import Recorded, Recording, record_log
from canter.logs.writing import writer_for
from canter.progress import Progress
from canter.run import Report, load_policy, stored_task
from canter.shipping.export import export as write_onnx
from canter.shipping.onnx_policy import OnnxPolicy
from canter.studies import is_study, resume_study
from canter.tuning.search import is_search, resume_search
from canter.viewing.playing import Show
from canter.viewing.playing import play as play_episodes
from canter.viewing.stage import Episode

Place = str | PathLike[str]
NEEDED_TO_JUDGE = "reward", "action_prob"  # though a run may have done without them


def train(
    method: Any = None,
    env: Any = None,
    *,
    out: Place | None = None,
    progress: bool = True,
    **settings: Any,
) -> Any:
    """Train on an environment or on `data`, and return the `Run` (with `seeds=K`, the `Runs`).

    A name such as "ppo" takes the tuned preset for the environment, if there is one. An agent
    such as `PPO(gamma=0.98)` is used exactly as it is. `settings` are the run's (`steps`,
    `num_envs`, `seed`, `addons`, `config`, ...) or the method's. Ctrl-C saves, then raises.
    """
    job = Job(progress)
    for _ in job.new(Plan.resolve(method, env, {**settings, "out": out})):
        pass
    return job.result


def iterate(
    method: Any = None,
    env: Any = None,
    *,
    out: Place | None = None,
    progress: bool = False,
    **settings: Any,
) -> Iterator[Report]:
    """`train` as a generator of reports. Leaving the loop early saves the run."""
    plan = Plan.resolve(method, env, {**settings, "out": out})
    with closing(Job(progress).new(plan)) as reports:
        for report in reports:
            yield report()


def resume(run: Place, *, trust: bool = False, progress: bool = True, **changes: Any) -> Any:
    """Continue a study, a search, or a run to its step budget, or with `steps=` to a new one.

    Code that the run cannot import by name is passed again: `env=`, `network=`, `method=`, ...
    """
    if is_search(Path(run)):
        return resume_search(Path(run), changes, trust, progress)
    if is_study(Path(run)):
        return resume_study(Path(run), changes, trust, progress)
    job = Job(progress)
    for _ in job.resumed(Path(run), changes, trust):
        pass
    return job.result


def load(run: Place, best: bool = False, *, trust: bool = False, **code: Any) -> Policy:
    """The last or the best policy of a run's folder, or that of a policy or checkpoint file.

    Your own `network=`, `method=` or `addons=` can be passed again. `trust` allows importing
    them by the names in the file.
    """
    return load_policy(Path(run), best, trust, code)


def evaluate(
    policy: Policy | Place,
    env: Any,
    episodes: int = 100,
    seed: int = 0,
    *,
    deterministic: bool | None = None,
    device: str = "auto",
    measures: Sequence[str] | str = (),
    **options: Any,
) -> Score:
    """Score a policy on whole episodes that training has not seen. `options` are as in `train`.

    Actions are as the task's published protocol has them: sampled on CoinRun and Procgen, and
    otherwise greedy. On those two, the score is of unseen levels, with `train` beside it.
    A benchmark that the policy was trained on keeps the `env_kwargs` that it had then.
    `measures` are taken from each episode's `info`, as in ["distance", "sharpe:profit"].
    """
    policy, measures = _policy_of(policy), coerce("measures", measures, tuple[str, ...])
    episodes, seed = coerce("episodes", episodes, Count), coerce("seed", seed, Natural)
    making = EnvOptions(**{"frame_stack": policy.spec.stack, **options})
    making = making.replace(env_kwargs=as_in_training(policy.spec.origin, env) | making.env_kwargs)
    with scoring(env, making, episodes, seed, deterministic, device, measures) as score:
        return score(policy)


def sweep(policy: Policy | Place, env: Any, over: Mapping[str, Any], **options: Any) -> Sweep:
    """`evaluate` for each combination of the environment's arguments, as in {"g": [2, 10, 20]}."""
    policy, points, fixed = _policy_of(policy), points_of(over), options.pop("env_kwargs", {})
    return Sweep(points, [evaluate(policy, env, env_kwargs=fixed | p, **options) for p in points])


def ope(
    policy: Policy | Place,
    data: Any,
    *,
    columns: Mapping[str, Any] | None = None,
    data_memory: float = USUAL_MEMORY,
    held_out: bool = False,
    best: bool = False,
    trust: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Valuation:
    """Estimate a policy's return from another policy's log, with no environment.

    `settings` are `gamma` (1), `deterministic` (True), `fqe_steps`, `fqe_hidden`, `seed` and
    `device`. A run lends its `columns`. With `held_out`, only its validation episodes count.
    """
    ready, how = _policy_of(policy, best, trust), Judging(**settings)
    folder = None if isinstance(policy, Policy) else Folder(Path(policy))
    stored = folder.read_settings() if folder and folder.is_run() else {"options": {}}
    own = {} if isinstance(data, Log) else stored["options"].get("columns", {})
    own = {role: name for role, name in own.items() if listed(name) or role not in NEEDED_TO_JUDGE}
    try:
        log = read_log(data, own | dict(columns or {}), data_memory)
    except Missing:
        if not own:
            raise
        log = read_log(data, columns, data_memory)
    Progress("", 0, coerce("progress", progress, bool)).say(str(log))
    taught = (stored.get("log") or {}).get("checksum") == log.facts["checksum"]
    share = stored["options"]["validation"] if taught and stored["runner"] == "offline" else 0
    if coerce("held_out", held_out, bool) and not share:
        raise SettingError("held_out needs an offline run with validation, and its own log.")
    found = Judge(log, ready.spec, how, share if held_out else 0)(ready)
    if taught and not held_out:
        found.notes.append(
            "The policy was trained on this log, which flatters it. Use another log, or --held-out."
        )
    return found


def record(
    source: Any,
    out: Place,
    env: Any = None,
    *,
    best: bool = False,
    trust: bool = False,
    **settings: Any,
) -> Recorded:
    """Write a log of a policy or a run, or with an environment in its place, of random actions.

    `out` ends in .parquet or .npz, or is a folder named like mine-v0 for a Minari data set.
    `settings` are `episodes` or `steps`, `seed`, `deterministic`, `epsilon`, `noise_std`, and
    those that make environments.
    """
    how = Recording(**{name: settings.pop(name) for name in Recording.hints() if name in settings})
    target, write = writer_for(out)
    path, policy, env = _source_and_env(source, env)
    policy = load(path, best, trust=trust) if path else policy
    env, options = stored_task(path, policy.spec if policy else None, env, trust, flatten(settings))
    return record_log(policy, env, options, how, target, write)


def export(
    policy: Policy | Place,
    file: Place,
    stochastic: bool = False,
    *,
    best: bool = False,
    trust: bool = False,
) -> dict[str, Any]:
    """Write ONNX from raw observations to env-ready actions, and return its description.

    It is greedy, or if `stochastic` it takes standard normal noise as an input.
    """
    ready, env = _policy_of(policy, best, trust), None
    if not isinstance(policy, Policy) and (folder := Folder(Path(policy))).is_run():
        # The file names the environment only if that takes no code, and no argument of the user's.
        stored = flat_settings(folder.read_settings())
        known = {f"env_kwargs.{name}" for name in as_in_training(ready.spec.origin, stored["env"])}
        plain = {name for name in stored if name.startswith("env_kwargs.")} <= known
        named = is_id(stored["env"]) and not (stored["wrappers"] or stored["time_limit"])
        env = stored["env"] if plain and named else None
    return write_onnx(ready, Path(file), stochastic, env)


def play(
    source: Any = None,
    env: Any = None,
    *,
    best: bool = False,
    trust: bool = False,
    progress: bool = True,
    **settings: Any,
) -> list[Episode]:
    """Show a policy, a run or an ONNX file in a window, or with `out=` write a GIF or an MP4.

    With no source, or an environment in its place, actions are random, or with `keyboard=True`
    a person's. Other `settings` are `episodes`, `steps`, `seed`, `fps`, `deterministic`, `keys`,
    `plot`, and those that make environments.
    """
    show = Show(**{name: settings.pop(name) for name in Show.hints() if name in settings})
    path, policy, env = _source_and_env(source, env)
    if path and path.suffix.lower() == ".onnx":
        policy = OnnxPolicy(path)
        env = policy.env if env is None and is_id(policy.env) else env
        if show.deterministic is None:
            show = show.replace(deterministic=not policy.stochastic)
    elif path:
        policy = load(path, best, trust=trust)
    env, options = stored_task(path, policy and policy.spec, env, trust, flatten(settings))
    return play_episodes(
        policy, env, options, show, Progress("", 0, coerce("progress", progress, bool)).say
    )


def _source_and_env(source: Any, env: Any) -> tuple[Path | None, Any, Any]:
    """The file or the policy that is to play, if actions are not random, and the environment."""
    if source is None and env is None:
        raise SettingError("There is nothing to play. Give a run, an ONNX file or an environment.")
    if source is None or (source == "random" and env is not None):
        return None, None, env
    if not isinstance(source, str | PathLike):
        is_env = env is None and not isinstance(source, Policy)
        return (None, None, source) if is_env else (None, _policy_of(source), env)
    path = Path(source).expanduser()
    is_env = env is None and not path.exists() and _names_env(source)
    return (None, None, source) if is_env else (path, None, env)


def _names_env(text: Any) -> bool:
    """Whether text that is no file's path is meant as an environment, and not a mistyped run."""
    return isinstance(text, str) and bool(":" in text or re.search(r"-v\d+$", text))


def _policy_of(given: Any, best: bool = False, trust: bool = False) -> Policy:
    if not isinstance(given, Policy | str | PathLike):
        raise SettingError(f"A canter policy or a run is needed, not {type(given).__name__}.")
    policy = given if isinstance(given, Policy) else load(given, best, trust=trust)
    if isinstance(policy.pure.model, World):
        raise SettingError("That is a model of the world, with no policy. Use: canter model RUN")
    return policy


def make_envs(env: Any, num_envs: int = 1, **options: Any) -> HostEnv:
    """A batch of simulators that you own: `train` accepts it, and `call` reaches one of them."""
    ready = open_env(
        env, EnvOptions(num_envs=num_envs, **{"backend": "gymnasium", **options}), 1, 0
    )
    if isinstance(ready, Env):
        raise SettingError("make_envs makes simulators on the host. Leave out backend='native'.")
    return ready
