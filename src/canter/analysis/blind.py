"""The best policy that ignores what it sees. A score that does not beat it shows no perception."""

import itertools
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Discrete
from jax import Array

from canter.analysis.evaluation import Evaluator, on_split
from canter.analysis.scores import Score
from canter.core.agent import Model
from canter.core.env import Env
from canter.core.errors import SettingError
from canter.core.observations import Observation
from canter.core.policy import Policy, PurePolicy
from canter.core.seeds import derive_seed
from canter.core.spec import Spec
from canter.envs.options import EnvOptions
from canter.envs.protocols import protocol_of
from canter.envs.sources import opened
from canter.ops.distributions import Hybrid

LONGEST = 24  # steps in a cycle
FINALISTS = 6


class Blind(Model):
    """Goes round a cycle of distributions over actions. Its memory is the time."""

    table: Any  # [LONGEST, action]: probabilities
    period: Any
    spec: Spec = eqx.field(static=True)

    @property
    def memory_size(self) -> int:
        return 1

    def __call__(self, obs: Observation, memory: Array) -> tuple[Hybrid, Array]:
        logits = jnp.log(self.table + 1e-12)[memory[:, 0].astype(int) % self.period]
        none = logits[:, :0]
        return Hybrid(self.spec.actions, logits, none, none, "clip"), memory + 1


def best_blind(
    env: Any, options: EnvOptions, episodes: int = 1000, trials: int | None = None
) -> tuple[Score, np.ndarray]:
    """The score on unseen levels of the best cycle found on training levels, and that cycle."""
    protocol = protocol_of(env, options.env_kwargs)
    kwargs = options.env_kwargs | protocol.undrawn | {"num_levels": 0, "rewards": True}
    options = options.replace(env_kwargs={k: x for k, x in kwargs.items() if k in protocol.facts})
    with opened(env, on_split(options, "train"), 32, 0) as ready:
        if not isinstance(ready.action_space, Discrete):
            raise SettingError(f"A blind policy needs Discrete actions, not {ready.action_space}.")
        spec, fused = Spec(ready.observation_space, ready.action_space), isinstance(ready, Env)
        heat = min(episodes, 500 if fused else 64)
        first, second = (
            Evaluator(ready, n, seed, False) for seed, n in enumerate([heat, 4 * heat])
        )
        trials = (150 if fused else 20) if trials is None else trials
        cycles = _search(lambda c: first(_policy(c, spec)).mean, spec.actions.sizes[0], trials)
        best = max(cycles[:FINALISTS], key=lambda cycle: second(_policy(cycle, spec)).mean)
    with opened(env, on_split(options, "test"), 32, 0) as ready:
        score = Evaluator(ready, episodes, 2, False)(_policy(best, spec))
    return replace(score, protocol=protocol_of(env, on_split(options, "test").env_kwargs)), best


def _policy(cycle: np.ndarray, spec: Spec) -> Policy:
    table = np.pad(cycle, [(0, LONGEST - len(cycle)), (0, 0)]).astype(np.float32)
    return Policy(PurePolicy(Blind(table, np.int32(len(cycle)), spec), {}, ()), spec)


def _search(score: Any, actions: int, trials: int) -> list[np.ndarray]:
    """Cycles from best to worst: actions, pairs with the best, rhythms, then mutations."""
    random, sure = np.random.default_rng(derive_seed(0, "blind")), np.eye(actions)
    tried: list[tuple[float, np.ndarray]] = []

    def attempt(cycle: np.ndarray) -> None:
        tried.append((score(cycle), cycle))
        tried.sort(key=lambda entry: -entry[0])

    for action in sure:
        attempt(0.7 * action[None] + 0.3 / actions)
    favourite = tried[0][1].argmax()
    for action in np.delete(sure, favourite, axis=0):
        attempt(0.98 * np.stack([sure[favourite], action]) + 0.02 / actions)
    pair = next(cycle for _, cycle in tried if len(cycle) == 2)
    for holds in itertools.product((1, 2, 4), repeat=2):
        attempt(np.repeat(pair, holds, axis=0))
    for _ in range(trials):
        cycle = tried[min(random.geometric(0.35), len(tried)) - 1][1]
        for _ in range(random.integers(1, 3)):
            cycle = _mutated(cycle, random)
        attempt(cycle)
    return [cycle for _, cycle in tried]


def _mutated(cycle: np.ndarray, random: np.random.Generator) -> np.ndarray:
    (steps, actions), kind = cycle.shape, random.integers(6)
    place, new = random.integers(steps), np.eye(actions)[random.integers(actions)]
    if kind == 0:
        return np.insert(cycle, place, new, axis=0)[:LONGEST]
    if kind == 1:
        return np.insert(cycle, [place] * random.integers(1, 5), cycle[place], axis=0)[:LONGEST]
    if kind == 2:
        return np.delete(cycle, place, axis=0) if steps > 1 else np.vstack([cycle, new])
    if kind == 3:
        return np.tile(cycle, (2, 1))[:LONGEST]
    if kind == 4:
        sharper = cycle ** random.choice([0.7, 2])
        return sharper / sharper.sum(1, keepdims=True)
    share = random.random() * (np.arange(steps) == place)[:, None]
    return cycle + share * (new - cycle)
