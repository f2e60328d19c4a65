"""Playing a trained, noisy or random policy, and keeping every step with its probability."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.analysis.evaluation import LONGEST, endless
from canter.core.actions import Action
from canter.core.device import Program, choose_device
from canter.core.env import Env, HostEnv
from canter.core.errors import EnvError, SettingError
from canter.core.keys import env_keys, method_key
from canter.core.observations import Observation
from canter.core.policy import Policy, PurePolicy
from canter.core.seeds import derive_seed, seed_words
from canter.core.settings import Count, Natural, Settings, Share, Weight
from canter.core.spec import Spec
from canter.core.trees import filled, joined, named, rows_of
from canter.core.types import Trajectory
from canter.envs.batched import reset_all, reset_where, select, step_all
from canter.envs.checks import NO_LEGAL_ACTION
from canter.envs.options import EnvOptions
from canter.envs.protocols import origin_of, protocol_of
from canter.envs.sources import opened
from canter.logs.writing import Table, Writer, as_table
from canter.ops.likelihood import around, log_likelihood, uniform_choices, uniform_log_likelihood
from canter.replay.dataset import EPISODE, TIME
from canter.replay.store import Store
from canter.runners.runner import size_in_bytes

ROLLOUT_BYTES, LONGEST_ROLLOUT = 2**24, 512
HOST_LANES, FUSED_LANES = 8, 128
STEPS_FOR_A_LANE = 10_000  # since each lane leaves an episode unfinished


class Recording(Settings):
    episodes: Count | None = None  # by default 100
    steps: Count | None = None  # in place of whole episodes
    seed: Natural = 0
    deterministic: bool | None = None
    epsilon: Share = 0.0  # the share of uniformly random actions
    noise_std: Weight = 0.0  # added to greedy numbers, whose range is -1 to 1

    @property
    def amount(self) -> int:
        return self.steps or self.episodes or 100

    def lanes(self, most: int) -> int:
        return min(most, -(-self.steps // STEPS_FOR_A_LANE) if self.steps else self.amount)


@dataclass(frozen=True)
class Behaviour:
    """A policy, which is greedy, noisy or sampled, mixed with uniform actions."""

    spec: Spec
    greedy: bool
    epsilon: float
    noise_std: float

    def __post_init__(self) -> None:
        actions = self.spec.actions
        if self.noise_std and not (self.greedy and actions.dimensions and self.epsilon < 1):
            raise SettingError(
                "noise_std is added to a policy's greedy continuous actions. For other noise, "
                "use epsilon or --sample."
            )
        if self.epsilon and not actions.bounded.all():
            raise SettingError(
                f"Uniform actions need bounds, and {actions.space} lacks some. Bound it."
            )

    @property
    def has_probabilities(self) -> bool:
        """Numbers that are certain have no density."""
        certain = self.greedy and not self.noise_std and self.epsilon < 1
        return not (certain and self.spec.actions.dimensions)

    def __call__(
        self, policy: PurePolicy | None, obs: Observation, memory: Array, key: Array
    ) -> tuple[Action, dict[str, Array], Array]:
        """The action, the extras that hold its probability, and the next memory."""
        actions, mask, keys = self.spec.actions, self.spec.mask(obs), jax.random.split(key, 4)
        numbers = jax.random.uniform(keys[0], (len(memory), actions.dimensions), minval=-1)
        action = Action(uniform_choices(actions, mask, len(memory)).sample(keys[1])[0], numbers)
        likelihoods = []
        if policy is not None:
            own, memory = policy.distribution(obs, memory)
            own = around(actions, own.mode(), self.noise_std) if self.greedy else own
            explore = jax.random.uniform(keys[2], memory.shape[:1]) < self.epsilon
            action = select(explore, action, own.sample(keys[3]))
        if policy is not None and self.epsilon < 1:
            usual = log_likelihood(own, _played(actions, action))
            likelihoods.append(jnp.log(1 - self.epsilon) + usual)
        if self.epsilon:
            uniform = uniform_log_likelihood(actions, mask, _played(actions, action))
            likelihoods.append(jnp.log(self.epsilon) + uniform)
        log_prob = jax.nn.logsumexp(jnp.stack(likelihoods), axis=0)
        return action, {"log_prob": log_prob} if self.has_probabilities else {}, memory


@dataclass
class Recorded:
    """A log that has been written. It can stand wherever its path can."""

    path: Path
    has_probabilities: bool
    steps: int = 0
    episodes: int = 0
    total_reward: float = 0.0

    @property
    def mean_return(self) -> float:
        return self.total_reward / self.episodes

    def __fspath__(self) -> str:
        return str(self.path)


def record_log(
    policy: Policy | None, env: Any, options: EnvOptions, how: Recording, path: Path, write: Writer
) -> Recorded:
    """Actions are greedy, or sampled where the task's protocol has them so."""
    if how.steps and how.episodes:
        raise SettingError("Give episodes or steps, not both.")
    protocol = protocol_of(env, options.env_kwargs)
    usual = not protocol.sampled or bool(how.noise_std)
    greedy = usual if how.deterministic is None else how.deterministic
    with opened(env, options, how.lanes(HOST_LANES), derive_seed(how.seed, "recording")) as ready:
        spaces = ready.observation_space, ready.action_space
        stack = options.frame_stack or 1 if isinstance(ready, Env) else ready.stack
        origin = origin_of(env, options.env_kwargs)
        spec = Spec(*spaces, stack, overlay=protocol.overlay, origin=origin)
        if policy:
            policy.spec.require_fit(*spaces)
        acting = policy.spec if policy else spec
        behaviour = Behaviour(acting, greedy, how.epsilon if policy else 1.0, how.noise_std)
        found = Recorded(path, behaviour.has_probabilities)
        most = HOST_LANES if spec.images else FUSED_LANES
        lanes = (
            ready.num_envs if isinstance(ready, HostEnv) else options.num_envs or how.lanes(most)
        )

        def counted(steps: Trajectory) -> Table:
            found.steps += len(steps.first)
            found.episodes += int(steps.first.sum())
            found.total_reward += float(steps.reward.sum(dtype=float))
            return as_table(acting, steps)

        write(
            path,
            spec,
            map(counted, _steps(policy.pure if policy else None, behaviour, ready, lanes, how)),
        )
    return found


def _steps(
    policy: PurePolicy | None, behaviour: Behaviour, env: Env | HostEnv, lanes: int, how: Recording
) -> Iterator[Trajectory]:
    """Steps in the order of their episodes.

    Each lane owes an equal share, since the first episodes to finish would be the short ones.
    """
    owed = np.array([len(part) for part in np.array_split(range(how.amount), lanes)])
    stores, times = [Store() for _ in range(lanes)], np.zeros(lanes, int)
    row_bytes = 2 * size_in_bytes(behaviour.spec.obs.zeros())
    length = int(np.clip(ROLLOUT_BYTES // (lanes * row_bytes), 1, LONGEST_ROLLOUT))
    play: Any = _fused if isinstance(env, Env) else _on_host
    for rollout, valid in play(policy, behaviour, env, lanes, length, how.seed):
        for lane in np.flatnonzero(owed):
            steps = rows_of(rollout, (valid[:, lane], lane))
            paid = np.cumsum(np.ones_like(steps.first) if how.steps else _ended(steps))
            steps = rows_of(steps, slice(paid.searchsorted(owed[lane]) + 1))
            if len(paid):
                _require_sound(behaviour.spec, steps)
                stores[lane].append(named(steps))
                owed[lane] -= min(paid[-1], owed[lane])
                times[lane] = 0 if paid[-1] else times[lane] + len(paid)
        if times.max() > LONGEST:
            raise endless()
        if not owed.any():
            break
    episode, time, size = -1, 0, max(ROLLOUT_BYTES // max(row_bytes, 128), 1)
    waiting: list[Trajectory] = []
    for store in stores:
        for start in range(0, len(store), size):
            steps = filled(rollout, store.read(start, start + size))
            places = np.arange(len(steps.first))
            numbers = episode + np.cumsum(steps.first)
            since = places - np.maximum.accumulate(np.where(steps.first, places, -time))
            episode, time = numbers[-1], since[-1] + 1
            waiting.append(steps._replace(extras=steps.extras | {EPISODE: numbers, TIME: since}))
            if sum(len(part.first) for part in waiting) >= size:
                yield joined(waiting)
                waiting = []
    yield from [joined(waiting)] if waiting else []


def _fused(
    policy: PurePolicy | None, behaviour: Behaviour, env: Env, lanes: int, length: int, seed: int
) -> Iterator[tuple[Trajectory, np.ndarray]]:
    """Rollouts, with where they hold real steps."""
    spec, words = behaviour.spec, np.stack([seed_words(seed, "recording", i) for i in range(2)])
    reset, device = partial(reset_all, env, spec), choose_device("auto", lambda: bool(spec.images))

    def begin(words: Array) -> Any:
        return *reset(env_keys(words[0], 0, (lanes,))), _blank(policy, lanes), np.ones(lanes, bool)

    def step(policy: Any, words: Array, going: Any, time: Array) -> tuple[Any, Trajectory]:
        (states, obs, memory, first), keys = going, env_keys(words[0], time + 1, (2, lanes))
        memory = jnp.where(first[:, None], 0.0, memory)
        action, extras, memory = behaviour(policy, obs, memory, method_key(words[1], time))
        states, out = step_all(env, spec, states, action, keys[0])
        row = Trajectory(obs, action, out.reward, out.obs, *out[2:4], first, None, extras)
        fresh = reset_where(env, _ended(row), lambda at: reset(keys[1][at]), (states, out.obs))
        return (*fresh, memory, _ended(row)), row

    def rollout(policy: Any, words: Array, going: Any, start: Array) -> tuple[Any, Trajectory]:
        return jax.lax.scan(partial(step, policy, words), going, start + jnp.arange(length))

    first, policy = Program(begin, device, words), jax.tree.map(np.asarray, policy)
    starting = first.compile(optimise=False)
    run = Program(rollout, device, policy, words, first.shapes, np.int32(0)).compile().result()
    going = starting.result()(words)
    for start in range(0, 2**31, length):
        going, steps = run(policy, words, going, np.int32(start))
        yield jax.tree.map(np.asarray, steps), np.ones((length, lanes), bool)


def _on_host(
    policy: PurePolicy | None,
    behaviour: Behaviour,
    envs: HostEnv,
    lanes: int,
    length: int,
    seed: int,
) -> Iterator[tuple[Trajectory, np.ndarray]]:
    """Rollouts start short, so that simulators play little that is not kept."""
    (leaves, structure), words = jax.tree.flatten(policy), seed_words(seed, "recording", 1)
    obs, first = envs.reset(derive_seed(seed, "recording")), np.ones(lanes, bool)

    def act(leaves: Any, obs: Observation, memory: Array, time: Array) -> Any:
        return behaviour(
            jax.tree.unflatten(structure, leaves), obs, memory, method_key(words, time)
        )

    memory, rows = _blank(policy, lanes), []
    program = Program(act, choose_device("cpu", bool), leaves, obs, memory, np.int32(0))
    choose = program.compile().result()
    for time in range(2**31):
        chosen = choose(leaves, obs, np.where(first[:, None], 0, memory), np.int32(time))
        action, extras, memory = jax.tree.map(np.array, chosen)
        step = envs.step(behaviour.spec.actions.decode(action))
        flags = step.terminated, step.truncated, first
        row = Trajectory(obs, action, step.reward, step.next_obs, *flags, None, extras)
        rows.append((row, np.ones(lanes, bool) if step.valid is None else step.valid))
        obs, first = step.obs, step.first
        if len(rows) == min(length, 1 + time // 8):
            yield jax.tree.map(lambda *leaves: np.stack(leaves), *rows)
            rows = []


def _played(actions: Any, action: Action) -> Action:
    """An action as the environment gets it, in which whole numbers have been rounded."""
    if not actions.whole.any():
        return action
    zero = actions.scaled(0.0)
    rounded = jnp.round((action.continuous - zero) * actions.scale) / actions.scale + zero
    inside = jnp.clip(rounded, actions.scaled(actions.low), actions.scaled(actions.high))
    return action._replace(continuous=jnp.where(actions.whole, inside, action.continuous))


def _blank(policy: PurePolicy | None, lanes: int) -> np.ndarray:
    return np.zeros((lanes, policy.model.memory_size if policy else 0), np.float32)


def _ended(steps: Trajectory) -> Any:
    return steps.terminated | steps.truncated


def _require_sound(spec: Spec, steps: Trajectory) -> None:
    if spec.obs.masks and spec.stuck(steps.obs).any():
        raise EnvError(f"In recording, {NO_LEGAL_ACTION}. Fix the environment.")
    numbers = jax.tree.leaves((steps.obs, steps.reward, steps.next_obs))
    if not all(np.isfinite(x).all() for x in numbers if x.dtype.kind == "f"):
        raise EnvError(
            "In recording, a reward or an observation is not finite. Fix the environment."
        )
