"""Training, loading and scoring."""

from collections.abc import Iterator
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any

from canter.analysis.evaluation import scoring
from canter.analysis.scores import Score
from canter.config import Plan
from canter.core.env import Env, HostEnv
from canter.core.errors import SettingError
from canter.core.parsing import coerce
from canter.core.policy import Policy
from canter.core.settings import Count, Natural
from canter.envs.protocols import as_in_training
from canter.envs.sources import EnvOptions, open_env
from canter.jobs import Job
from canter.run import Report, load_policy
from canter.studies import is_study, resume_study

Place = str | PathLike[str]


def train(
    method: Any = None,
    env: Any = None,
    *,
    out: Place | None = None,
    progress: bool = True,
    **settings: Any,
) -> Any:
    """Train a method on an environment, and return the `Run` (with `seeds=K`, the `Runs`).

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
    """Continue a study, or a run to its step budget, or with `steps=` to a new one.

    Code that the run cannot import by name is passed again: `env=`, `network=`, `method=`, ...
    """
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
    **options: Any,
) -> Score:
    """Score a policy on whole episodes that training has not seen. `options` are as in `train`.

    Actions are as the task's published protocol has them: sampled on CoinRun and Procgen, and
    otherwise greedy. On those two, the score is of unseen levels, with `train` beside it.
    A benchmark that the policy was trained on keeps the `env_kwargs` that it had then.
    """
    if not isinstance(policy, Policy | str | PathLike):
        raise SettingError(f"evaluate needs a canter policy or a run, not {type(policy).__name__}.")
    policy = policy if isinstance(policy, Policy) else load(policy)
    episodes, seed = coerce("episodes", episodes, Count), coerce("seed", seed, Natural)
    making = EnvOptions(**{"frame_stack": policy.spec.stack, **options})
    making = making.replace(env_kwargs=as_in_training(policy.spec.origin, env) | making.env_kwargs)
    with scoring(env, making, episodes, seed, deterministic, device) as score:
        return score(policy)


def make_envs(env: Any, num_envs: int = 1, **options: Any) -> HostEnv:
    """A batch of simulators that you own: `train` accepts it, and `call` reaches one of them."""
    ready = open_env(
        env, EnvOptions(num_envs=num_envs, **{"backend": "gymnasium", **options}), 1, 0
    )
    if isinstance(ready, Env):
        raise SettingError("make_envs makes simulators on the host. Leave out backend='native'.")
    return ready
