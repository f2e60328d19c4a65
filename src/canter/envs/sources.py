"""From whatever the user passed as an environment, to one that a runner can drive."""

import inspect
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.vector import VectorEnv

from canter.core.code import import_from_here, resolve
from canter.core.env import Env, HostEnv
from canter.core.errors import CanterError, SettingError, SimulatorError, unknown
from canter.core.seeds import derive_seed
from canter.core.spaces import unbatch
from canter.core.spec import Spec
from canter.envs import atari
from canter.envs.as_gymnasium import Single
from canter.envs.builtin import BUILTINS
from canter.envs.groups import Groups, Loose
from canter.envs.options import EnvOptions
from canter.envs.pool import Pool
from canter.envs.pooled import EnvPool
from canter.envs.portable import Portable
from canter.envs.procgen import NAMES, Procgen, ProcgenOptions
from canter.envs.protocols import atari_options, family_of
from canter.envs.simulators import Recipe
from canter.envs.vector import Vector
from canter.envs.worker import failure, portable
from canter.envs.wrappers import FrameStack, TimeLimit

SLOW_STEP = 5e-4  # seconds; a round trip to a worker costs about a tenth of this
MOST_WORKERS = 32  # by default, or the number of cores if that is more
Camera = Callable[[gymnasium.Env], gymnasium.Env]


def is_free(env: Any) -> bool:
    """Whether copies of `env` are known to need no licence: it is a standard benchmark."""
    if family_of(env):
        return True
    if not isinstance(env, str) or env in BUILTINS:
        return isinstance(env, str | Env)
    entry = getattr(gymnasium.registry.get(env), "entry_point", None)
    return isinstance(entry, str) and entry.startswith(("gymnasium.", "canter."))


@contextmanager
def opened(
    env: Any, options: EnvOptions, usual: int, seed: int, camera: Camera | None = None
) -> Iterator[Env | HostEnv]:
    """`open_env`, closing afterwards whatever canter made."""
    ready = open_env(env, options, usual, seed, camera)
    try:
        yield ready
    finally:
        if isinstance(ready, HostEnv) and ready is not env:
            ready.close()


def open_env(
    env: Any, options: EnvOptions, usual: int, seed: int, camera: Camera | None = None
) -> Env | HostEnv:
    """A JAX environment, or a batch of simulators.

    Unless the options say how many, there is one simulator, or `usual` of a free kind. A `camera`
    is one more wrapper, under which a JAX environment is stepped from the host.
    """
    if isinstance(env, HostEnv | VectorEnv):
        return _ready_made(env, options, owned=False)
    count = options.num_envs or (usual if is_free(env) else 1)
    threaded = options.backend == "envpool" or family_of(env) in ("Procgen", "Atari")
    if not options.lockstep:
        return _loose(env, options, count, threaded)
    groups = options.env_groups or (2 if threaded and _suits_groups(count) else 1)
    if groups > 1:
        return _in_groups(env, options, count, groups, seed, threaded)
    if threaded:
        return _threaded(env, options, count, seed)
    limit, stack = options.time_limit, options.frame_stack or 1
    if isinstance(env, str):
        env, limit = _look_up(env.strip(), options)
    elif not callable(env) and options.env_kwargs:
        raise SettingError("env_kwargs cannot reach an instance. Pass the function that makes it.")
    elif callable(env):
        env = _bind(env, options.env_kwargs)
    recipe = Recipe(env, (*options.wrappers, *([camera] if camera else [])), limit, stack)
    workers = min(options.workers or 0, count)
    if workers and callable(env):
        return Pool(recipe, count, workers, options.step_timeout)

    made = _make(env) if callable(env) else env
    if isinstance(made, HostEnv | VectorEnv):
        return _ready_made(made, options.replace(env_kwargs={}), owned=made is not env)
    if isinstance(made, Env) and not (camera or _needs_host(options)):
        for wrapper in options.wrappers:
            made = wrapper(made)
        made = TimeLimit(made, limit) if limit else made
        return FrameStack(made, stack) if stack > 1 else made
    if isinstance(made, Env):
        recipe = replace(recipe, make=partial(Single, made))
        return Pool(recipe, options.num_envs or usual, workers, options.step_timeout)
    if options.backend == "native":
        raise SettingError("backend='native' needs a JAX environment. Leave backend out.")
    first = recipe.wrap(made)
    if made is env and (count > 1 or workers):
        raise SettingError(
            "An instance is one simulator in this process. For num_envs or workers, pass a "
            "function that makes it."
        )
    if options.workers is None and count > 1 and _suits_workers(first, recipe):
        first.close()
        workers = min(count, max(MOST_WORKERS, os.cpu_count() or 1))
        return Pool(recipe, count, workers, options.step_timeout)
    return Pool(recipe, count, made=first, owned=made is not env)


def _needs_host(options: EnvOptions) -> bool:
    needs = bool(options.workers) or not all(isinstance(w, Portable) for w in options.wrappers)
    if needs and options.backend == "native":
        raise SettingError(
            "Your own wrappers and workers are for Gymnasium. Leave out backend='native'."
        )
    return needs or options.backend == "gymnasium"


def _look_up(name: str, options: EnvOptions) -> tuple[Any, int | None]:
    """What makes the environment called `name`, and the time limit still to be put around it."""
    kwargs, limit = options.env_kwargs, options.time_limit
    if ":" in name:
        module, _, name_in_module = name.partition(":")
        if all(part.isidentifier() for part in name_in_module.split(".")):
            found = resolve(name)
            return _bind(found, kwargs) if callable(found) else found, limit
        import_from_here(module)  # Gymnasium's own form: a module that registers an id
        name = name_in_module
    builtin = BUILTINS.get(name.removeprefix("canter/"))
    if builtin:
        twin = name in BUILTINS and (name in gymnasium.registry or builtin.original is not None)
        takes = kwargs.keys() <= inspect.signature(builtin.maker).parameters.keys()
        if not _needs_host(options) and (takes or not twin or options.backend == "native"):
            return _bind(builtin.maker, kwargs), limit or builtin.time_limit
        if builtin.original and name in BUILTINS:
            return partial(builtin.original, **{"max_episode_steps": limit, **kwargs}), None
        name = name if name in gymnasium.registry else f"canter/{name}"
    if name not in gymnasium.registry:
        remedy = "Use a Gymnasium id, or module:function. `canter list` shows the built-in ones."
        raise unknown("environment", name, [*BUILTINS, *NAMES, *gymnasium.registry], remedy)
    settings = {"disable_env_checker": True, "max_episode_steps": limit, **kwargs}
    return partial(_make_registered, gymnasium.spec(name), settings), None


def _make_registered(spec: Any, settings: dict[str, Any]) -> gymnasium.Env:
    try:
        return gymnasium.make(spec, **settings)
    except (gymnasium.error.Error, ImportError) as error:
        raise SettingError(f"Cannot make {spec.id}: {' '.join(str(error).split())}") from None
    except TypeError as error:
        if "keyword argument" not in str(error):
            raise
        cause = str(error).partition(" was raised")[0]
        raise SettingError(f"Cannot make {spec.id}: {cause}. Check env_kwargs.") from None


def _bind(make: Callable[..., Any], kwargs: dict[str, Any]) -> Callable[[], Any]:
    try:
        inspect.signature(make).bind(**kwargs)
    except TypeError as error:
        name = getattr(make, "__name__", "the environment")
        raise SettingError(f"Cannot call {name}: {error}. Check env_kwargs.") from None
    return partial(make, **kwargs)


def _make(make: Callable[[], Any]) -> Any:
    try:
        return make()
    except CanterError:
        raise
    except Exception as error:
        failed = failure(error)
        assert isinstance(failed, SimulatorError)
        raise SimulatorError(
            f"The environment could not start: it {failed}.", failed.trace
        ) from None


def _ready_made(envs: HostEnv | VectorEnv, options: EnvOptions, owned: bool) -> HostEnv:
    defaults = EnvOptions(num_envs=envs.num_envs, backend="gymnasium", frame_stack=1, env_groups=1)
    if isinstance(envs, HostEnv):
        loose = isinstance(envs, Loose)
        defaults = defaults.replace(
            frame_stack=envs.stack, env_groups=envs.groups, lockstep=not loose
        )
    for name, default in vars(defaults).items():
        if getattr(options, name) not in (default, getattr(EnvOptions(), name)):
            raise SettingError(
                f"{name}={getattr(options, name)!r} cannot apply to a ready-made batch of "
                f"{envs.num_envs} environments. Leave it out, or pass a function that makes one."
            )
    return envs if isinstance(envs, HostEnv) else Vector(envs, owned)


def _suits_groups(count: int) -> bool:
    """With few cores and no GPU, the simulators and the policy would only take turns on them."""
    spare = jax.default_backend() != "cpu" or (os.cpu_count() or 1) >= 4
    return spare and count >= 16 and count % 2 == 0


def _in_groups(
    env: Any, options: EnvOptions, count: int, groups: int, seed: int, threaded: bool
) -> HostEnv:
    if count % groups or (options.workers or 0) % groups:
        raise SettingError(f"env_groups={groups} must divide num_envs ({count}) and workers.")
    if not (threaded or options.workers) or not (isinstance(env, str | Env) or callable(env)):
        raise SettingError(
            "env_groups needs simulators that step outside this thread. Pass an id or a function, "
            "and set workers."
        )
    workers = options.workers and options.workers // groups
    each = options.replace(num_envs=count // groups, env_groups=1, workers=workers)
    with ExitStack() as stack:
        made: Any = (open_env(env, each, 1, derive_seed(seed, "group", g)) for g in range(groups))
        parts = [stack.enter_context(part) for part in made]
        stack.pop_all()
    return Groups(parts)


def _loose(env: Any, options: EnvOptions, count: int, threaded: bool) -> HostEnv:
    workers = count if options.workers is None else min(options.workers, count)
    if threaded or not workers or not (isinstance(env, str | Env) or callable(env)):
        raise SettingError(
            "lockstep=no needs Gymnasium simulators in worker processes. Pass an id or a function, "
            "and leave out EnvPool and workers=0."
        )
    if count % workers or (options.env_groups or 1) > 1:
        raise SettingError(
            f"With lockstep=no, each worker is a group. Leave out env_groups, and let workers "
            f"({workers}) divide num_envs ({count})."
        )
    each = options.replace(num_envs=count // workers, workers=1, lockstep=True)
    with ExitStack() as stack:
        with ThreadPoolExecutor(workers) as threads:  # so that they start side by side
            made: Any = [threads.submit(open_env, env, each, 1, 0) for _ in range(workers)]
        for part in made:
            if not part.exception():
                stack.push(part.result())
        loose = Loose([part.result() for part in made])
        stack.pop_all()
    return loose


def _threaded(env: Any, options: EnvOptions, count: int, seed: int) -> HostEnv:
    """A batch from EnvPool or ale-py."""
    if not isinstance(env, str):
        raise SettingError("backend='envpool' needs an id. Leave backend out.")
    name, family, kwargs = env.strip(), family_of(env), options.env_kwargs
    stacked = (options.frame_stack or 1) > 1 and family != "Atari"
    if options.wrappers or options.workers or stacked or options.backend == "native":
        raise SettingError(
            f"{name} steps in threads here, with no wrappers, workers, native backend or, but for "
            "Atari, frame_stack. Leave those out, or pass a function that makes a gymnasium.Env."
        )
    limit = {"max_episode_steps": options.time_limit} if options.time_limit else {}
    if family == "Procgen":
        return Procgen(name, count, seed, ProcgenOptions(**kwargs), limit)
    if family != "Atari":
        return EnvPool(name, count, seed, limit | kwargs)
    game, stack = name.removeprefix("ALE/").removesuffix("-v5"), options.frame_stack or atari.STACK
    settings = atari_options(kwargs, options.time_limit)
    if options.backend == "envpool":
        return atari.PooledAtari(game, count, seed, stack, settings)
    return atari.AleAtari(game, count, stack, settings)


def _suits_workers(env: gymnasium.Env, recipe: Recipe) -> bool:
    """Whether up to three random steps are all slow, and the simulator can move to a worker."""
    try:
        spec = Spec(env.observation_space, env.action_space, recipe.frame_stack)
        obs, random = env.reset(seed=0)[0], np.random.default_rng(0)
        for _ in range(3):
            action = spec.random_actions(spec.obs.encode(obs, None), random)
            start = time.perf_counter()
            obs, _, terminated, truncated, _ = env.step(unbatch(env.action_space, action)[0])
            if time.perf_counter() - start < SLOW_STEP:
                return False
            if terminated or truncated:
                break
        portable(recipe)
    except Exception:  # training meets the same fault, and reports it in full
        return False
    return os.name == "posix"
