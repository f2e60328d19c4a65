"""Scoring a policy on whole episodes, in raw reward."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.core.device import Program
from canter.core.env import Env, HostEnv
from canter.core.errors import EnvError
from canter.core.keys import env_keys, method_key
from canter.core.policy import Policy
from canter.core.seeds import derive_seed, seed_words
from canter.envs.batched import reset_all, step_all
from canter.envs.checks import NO_LEGAL_ACTION

LONGEST = 1_000_000  # steps, after which an episode is taken to be endless
MOST_LANES = 1024


@dataclass(frozen=True)
class Score:
    returns: np.ndarray
    lengths: np.ndarray
    deterministic: bool  # whether actions were greedy

    @property
    def episodes(self) -> int:
        return len(self.returns)

    @property
    def mean(self) -> float:
        return float(self.returns.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% confidence interval of the mean."""
        return mean_interval(self.returns)

    def __str__(self) -> str:
        low, high = self.interval
        return (
            f"{self.mean:.6g} (95% interval {low:.6g} to {high:.6g}) over {self.episodes} "
            f"episodes, with {'greedy' if self.deterministic else 'sampled'} actions"
        )


def mean_interval(values: np.ndarray) -> tuple[float, float]:
    """Student's 95% interval. One value says nothing of its spread, so its interval is endless."""
    from scipy.special import stdtrit

    if len(values) < 2:
        return -math.inf, math.inf
    reach = stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / math.sqrt(len(values))
    return float(values.mean() - reach), float(values.mean() + reach)


class Evaluator:
    """Scores policies of one shape, each on the same episodes.

    Each lane plays a number of episodes that is fixed beforehand. Taking the first ones to finish
    would favour short episodes.
    """

    def __init__(self, env: Env | HostEnv, episodes: int, seed: int, deterministic: bool) -> None:
        self._env, self._episodes, self._seed = env, episodes, seed
        self._deterministic = deterministic
        self._play: Any = None

    def __call__(self, policy: Policy) -> Score:
        env = self._env
        policy.spec.require_fit(env.observation_space, env.action_space)
        played = self._fused(policy, env) if isinstance(env, Env) else self._host(policy, env)
        return Score(played[0], played[1], self._deterministic)

    def _host(self, policy: Policy, envs: HostEnv) -> tuple[np.ndarray, np.ndarray]:
        n = envs.num_envs
        owed = np.array([len(part) for part in np.array_split(range(self._episodes), n)])
        results: list[list[tuple[float, int]]] = [[] for _ in range(n)]
        obs, first = envs.reset(derive_seed(self._seed, "evaluation")), np.ones(n, bool)
        random = np.random.default_rng(seed_words(self._seed, "evaluation actions"))
        memory = np.zeros((n, policy.pure.model.memory_size), np.float32)
        returns, lengths = np.zeros(n), np.zeros(n, int)
        while owed.any():
            memory[first], returns[first], lengths[first] = 0, 0, 0
            actions, memory = policy.act(obs, memory, None if self._deterministic else random)
            step = envs.step(actions)
            returns, lengths = returns + step.reward, lengths + 1
            for lane in np.flatnonzero((step.terminated | step.truncated) & (owed > 0)):
                results[lane].append((returns[lane], lengths[lane]))
                owed[lane] -= 1
            if lengths.max() > LONGEST:
                raise _endless()
            obs, first = step.obs, step.first
        table = np.array([episode for lane in results for episode in lane])
        return table[:, 0], table[:, 1].astype(int)

    def _fused(self, policy: Policy, env: Env) -> tuple[np.ndarray, np.ndarray]:
        lanes = min(self._episodes, MOST_LANES)
        leaves, structure = jax.tree.flatten(policy.pure)
        spec, size = policy.spec, policy.pure.model.memory_size

        def play(leaves: Any, words: Array) -> Any:
            pure = jax.tree.unflatten(structure, leaves)

            def step(loop: Any) -> Any:
                time, states, obs, memory, (returns, lengths, playing, stuck) = loop
                act_key = method_key(words, time)
                stuck |= (spec.stuck(obs) & playing).any() if spec.obs.masks else False
                action, memory = pure.act(obs, memory, None if self._deterministic else act_key)
                states, out = step_all(env, spec, states, action, env_keys(words, time, (lanes,)))
                returns, lengths = returns + jnp.where(playing, out.reward, 0), lengths + playing
                playing &= ~out.terminated & ~out.truncated
                return time + 1, states, out.obs, memory, (returns, lengths, playing, stuck)

            states, obs = reset_all(env, spec, env_keys(words, 0, (lanes,)))
            totals = jnp.zeros(lanes), jnp.zeros(lanes, int), jnp.ones(lanes, bool), False
            loop = 1, states, obs, jnp.zeros((lanes, size)), totals
            return jax.lax.while_loop(lambda x: x[-1][2].any() & (x[0] <= LONGEST), step, loop)[-1]

        seeds = [seed_words(self._seed, "evaluation", i) for i in range(0, self._episodes, lanes)]
        if self._play is None:
            self._play = Program(play, jax.devices("cpu")[0], leaves, seeds[0]).compile().result()
        rounds = zip(*(self._play(leaves, words) for words in seeds), strict=True)
        returns, lengths, playing, stuck = (np.ravel(x)[: self._episodes] for x in rounds)
        if playing.any():
            raise _endless()
        if stuck.any() or not np.isfinite(returns).all():
            fault = NO_LEGAL_ACTION if stuck.any() else "a reward is NaN or infinite"
            raise EnvError(f"In evaluation, {fault}. Fix the environment.")
        return returns.astype(float), lengths.astype(int)


def _endless() -> EnvError:
    return EnvError(f"An episode has not ended after {LONGEST:,} steps. Set a time_limit.")
