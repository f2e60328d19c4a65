"""From a plan, its environments and its log to what trains, and to what plays apart."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from canter.config import Plan
from canter.core.env import Env, HostEnv
from canter.core.errors import DataError, SettingError
from canter.core.interrupts import Interrupts
from canter.core.spec import FROM_LOG, Spec
from canter.envs.goals import judge_of
from canter.envs.groups import Loose
from canter.envs.protocols import origin_of
from canter.envs.sources import is_free
from canter.logs.log import Log, read_log
from canter.options import Options
from canter.replay.dataset import Dataset
from canter.run import starting_spec
from canter.runners.cluster.connection import import_ray
from canter.runners.engine import Engine
from canter.runners.fused import FusedRunner
from canter.runners.host import HostRunner
from canter.runners.offline import OfflineRunner, offline_engine
from canter.runners.priming import require_replay
from canter.runners.ready import ReadyRunner
from canter.runners.runner import Runner


def log_of(plan: Plan) -> Log | None:
    options = plan.options
    return read_log(options.data, options.columns, options.data_memory) if options.data else None


def spec_for(plan: Plan, env: Env | HostEnv | None, log: Log | None, saved: Spec | None) -> Spec:
    """`saved` is that of a run which is resumed.

    Weights act on the scale of their own spaces, so where a log is involved those stay if they fit.
    """
    agent, options, earlier = plan.agent, plan.options, saved or starting_spec(plan)
    facts: dict[str, Any]
    if env is None:
        assert log is not None
        if saved:
            return saved
        with suppress(DataError):
            if earlier:
                return log.dataset(earlier).spec
        found = log.spec(agent.action_range)
        spaces = found.obs.space, found.actions.space
        facts = {"stack": found.stack, "overlay": found.overlay, "origin": found.origin}
    else:
        spaces = env.observation_space, env.action_space
        facts = {
            "stack": options.frame_stack or 1 if isinstance(env, Env) else env.stack,
            "overlay": plan.protocol.overlay,
            "origin": origin_of(plan.env, options.env_kwargs),
        }
    if env is not None and earlier and earlier.origin == FROM_LOG:
        with suppress(SettingError):
            earlier.require_fit(*spaces)
            return earlier
    return agent.spec(spaces[0], spaces[1], **facts)


def engine_for(
    plan: Plan, env: Env | HostEnv | None, log: Log | None, saved: Spec | None = None
) -> Engine:
    options, spec = plan.options, spec_for(plan, env, log, saved)
    lanes = env.num_envs if isinstance(env, HostEnv) else options.num_envs
    plays = not (plan.is_offline or options.actors)
    lanes = _lanes_of_actors(plan, env) if options.actors else lanes
    how = options.steps, options.debug_nans, partial(judge_of, env) if plays else None
    engine = Engine.of(plan.agent, plan.addons, spec, lanes or plan.agent.usual_envs, *how)
    if log is not None:
        require_replay(engine)
    return offline_engine(engine) if plan.is_offline else engine


def _lanes_of_actors(plan: Plan, env: Env | HostEnv | None) -> int:
    """Each has equally many environments, and at least one. `env` is one, or a ready-made batch."""
    actors, free = plan.options.actors or 1, isinstance(env, Env) or is_free(plan.env)
    batch = env.num_envs if isinstance(env, HostEnv) else 1
    usual = plan.agent.usual_envs if free else batch * actors
    return max((plan.options.num_envs or usual) // actors, 1) * actors


def runner_for(
    plan: Plan,
    engine: Engine,
    env: Env | HostEnv | None,
    data: Dataset | None,
    seeds: Sequence[int],
    env_seed: int,
    interrupts: Interrupts,
    programs: dict[Any, Any] | None = None,
) -> Runner:
    """Fused runners that are given the same `programs` compile each one once."""
    options, device = plan.options, plan.options.device
    if options.devices > 1 and (plan.is_offline or not isinstance(env, Env)):
        raise SettingError("devices needs a JAX environment. Leave it out, or use --actors.")
    if options.actors:
        import_ray()
        from canter.runners.cluster.layouts import layout_of

        return layout_of(engine)(
            engine, plan.env, options.replace(seed=seeds[0]), env_seed, interrupts
        )
    if plan.is_offline:
        assert data is not None
        taught, held_out = data.split(share := plan.options.validation)
        how = seeds[0], device, interrupts, held_out if share else None
        return OfflineRunner(engine, taught.transitions(), *how)
    assert env is not None
    if isinstance(env, Env):
        return FusedRunner(engine, env, seeds, device, interrupts, programs, options.devices)
    kind = ReadyRunner if isinstance(env, Loose) else HostRunner
    return kind(engine, env, seeds[0], env_seed, device, interrupts)


def apart(plan: Plan, env: Env | HostEnv | None, purpose: str) -> Options:
    """The options of environments that are played while `env` is open for training."""
    options, levels = plan.options, plan.protocol.has_levels
    if isinstance(env, HostEnv) and not plan.is_offline:
        if not (isinstance(plan.env, str | Env) or callable(plan.env)):
            raise SettingError(
                f"{purpose} needs simulators apart from the training ones. Pass the "
                "environment as an id or a function."
            )
        if not (options.eval_envs or options.eval_workers) and not is_free(plan.env):
            raise SettingError(
                f"{purpose} needs simulators apart from the training ones, and canter makes "
                "none unasked. Allow one more with eval_envs=1."
            )
    kwargs = {n: x for n, x in options.env_kwargs.items() if not (levels and n == "split")}
    lanes = options.eval_envs or (None if levels or not is_free(plan.env) else 4)
    return options.plain(lanes, env_kwargs=kwargs)
