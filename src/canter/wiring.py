"""From a plan and its environments to what trains, and to what plays apart from training."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from canter.config import Options, Plan
from canter.core.env import Env, HostEnv
from canter.core.errors import SettingError
from canter.core.interrupts import Interrupts
from canter.envs.goals import judge_of
from canter.envs.protocols import origin_of
from canter.envs.sources import is_free
from canter.runners.engine import Engine
from canter.runners.fused import FusedRunner
from canter.runners.host import HostRunner
from canter.runners.runner import Runner


def engine_for(plan: Plan, env: Env | HostEnv) -> Engine:
    options = plan.options
    stack = options.frame_stack or 1 if isinstance(env, Env) else env.stack
    spaces = env.observation_space, env.action_space
    origin = origin_of(plan.env, options.env_kwargs)
    spec = plan.agent.spec(*spaces, stack=stack, overlay=plan.protocol.overlay, origin=origin)
    lanes = (
        env.num_envs if isinstance(env, HostEnv) else options.num_envs
    ) or plan.agent.usual_envs
    how = options.steps, options.debug_nans, partial(judge_of, env)
    return Engine.of(plan.agent, plan.addons, spec, lanes, *how)


def runner_for(
    engine: Engine,
    env: Env | HostEnv,
    seeds: Sequence[int],
    env_seed: int,
    device: str,
    interrupts: Interrupts,
    programs: dict[Any, Any] | None = None,
) -> Runner:
    """Fused runners that are given the same `programs` compile each one once."""
    if isinstance(env, Env):
        return FusedRunner(engine, env, seeds, device, interrupts, programs)
    return HostRunner(engine, env, seeds[0], env_seed, device, interrupts)


def apart(plan: Plan, env: Env | HostEnv, purpose: str) -> Options:
    """The options of environments that are played while `env` is open for training."""
    options, levels = plan.options, plan.protocol.has_levels
    if isinstance(env, HostEnv):
        if not (isinstance(plan.env, str | Env) or callable(plan.env)):
            raise SettingError(
                f"{purpose} needs simulators apart from the training ones. Pass the "
                "environment as an id or a function."
            )
        if options.eval_envs is None and not is_free(plan.env):
            raise SettingError(
                f"{purpose} needs simulators apart from the training ones, and canter makes "
                "none unasked. Allow one more with eval_envs=1."
            )
    kwargs = {n: x for n, x in options.env_kwargs.items() if not (levels and n == "split")}
    lanes = options.eval_envs or (None if levels else 4)
    return options.replace(num_envs=lanes, env_groups=1, env_kwargs=kwargs)
