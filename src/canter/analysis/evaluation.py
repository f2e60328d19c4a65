"""Scoring a policy on whole episodes, in raw reward."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.analysis.scores import Score
from canter.core.device import Program, choose_device, gpu_helps
from canter.core.env import Env, HostEnv
from canter.core.errors import EnvError
from canter.core.keys import env_key, env_keys, method_key
from canter.core.policy import Policy, PurePolicy
from canter.core.seeds import derive_seed, seed_words
from canter.core.spec import Spec
from canter.envs.batched import reset_all, reset_where, step_all
from canter.envs.checks import NO_LEGAL_ACTION
from canter.envs.protocols import protocol_of
from canter.envs.sources import EnvOptions, opened

LONGEST = 1_000_000  # steps, after which an episode is taken to be endless
MOST_LANES = 1024
IMAGE_LANES = 32  # on a CPU, where every lane costs as much after its last episode as before


@contextmanager
def scoring(
    env: Any,
    options: EnvOptions,
    episodes: int,
    seed: int,
    deterministic: bool | None = None,
    device: str = "auto",
) -> Iterator[Callable[[Policy], Score]]:
    """A function that scores policies as the task's published protocol does.

    A game with levels is played on unseen ones and on those of training, unless `split` is set.
    """
    protocol = protocol_of(env, options.env_kwargs)
    greedy = not protocol.sampled if deterministic is None else deterministic
    usual = min(episodes, IMAGE_LANES if protocol.has_levels else 8)
    both = protocol.has_levels and "split" not in options.env_kwargs
    with ExitStack() as stack:
        judges = []
        for one in [on_split(options, "test"), on_split(options, "train")] if both else [options]:
            ready = stack.enter_context(opened(env, one, usual, derive_seed(seed, "evaluation")))
            rules = protocol_of(env, one.env_kwargs, one.time_limit)
            judges.append((Evaluator(ready, episodes, seed, greedy, device), rules))

        def score(policy: Policy) -> Score:
            scores = [replace(judge(policy), protocol=rules) for judge, rules in judges]
            return replace(scores[0], train=scores[1] if both else None)

        yield score


def on_split(options: Any, split: str) -> Any:
    return options.replace(env_kwargs=options.env_kwargs | {"split": split})


class Evaluator:
    """Scores policies of one shape, each on the same episodes.

    Every episode that starts is played to its end. Taking the first ones to finish would favour
    short episodes.
    """

    def __init__(
        self, env: Env | HostEnv, episodes: int, seed: int, greedy: bool, device: str = "auto"
    ) -> None:
        self._env, self._episodes, self._seed = env, episodes, seed
        self._deterministic, self._device = greedy, device
        self._play: Any = None

    def __call__(self, policy: Policy) -> Score:
        env = self._env
        policy.spec.require_fit(env.observation_space, env.action_space)
        played = self._fused(policy, env) if isinstance(env, Env) else self._host(policy, env)
        returns, lengths, successes = np.array(played, float).T  # a success is NaN if not reported
        won = None if np.isnan(successes).all() else successes > 0
        return Score(returns, lengths.astype(int), self._deterministic, won)

    def _host(self, policy: Policy, envs: HostEnv) -> list[Any]:
        n = envs.num_envs
        owed = np.array([len(part) for part in np.array_split(range(self._episodes), n)])
        results: list[list[Any]] = [[] for _ in range(n)]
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
                success = np.nan if step.success is None else step.success[lane]
                results[lane].append((returns[lane], lengths[lane], success))
                owed[lane] -= 1
            if lengths.max() > LONGEST:
                raise _endless()
            obs, first = step.obs, step.first
        return [episode for lane in results for episode in lane]

    def _fused(self, policy: Policy, env: Env) -> np.ndarray:
        leaves, structure = jax.tree.flatten(jax.tree.map(np.asarray, policy.pure))
        if self._play is None:
            weights = sum(leaf.size for leaf in leaves)
            device = choose_device(self._device, lambda: gpu_helps(weights, 0))
            costly = device.platform == "cpu" and (env.costly_reset or policy.spec.images)
            lanes = min(self._episodes, IMAGE_LANES if costly else MOST_LANES)
            game = Game(env, policy.spec, self._episodes, lanes, self._deterministic)
            self._words = np.stack([seed_words(self._seed, "evaluation", i) for i in range(3)])
            play = Program(
                lambda x, w: game(jax.tree.unflatten(structure, x), w), device, leaves, self._words
            )
            self._play = play.compile().result()
        results, endless, stuck = self._play(leaves, self._words)
        if endless:
            raise _endless()
        if stuck or not np.isfinite(np.asarray(results)[:, 0]).all():
            fault = NO_LEGAL_ACTION if stuck else "a reward is NaN or infinite"
            raise EnvError(f"In evaluation, {fault}. Fix the environment.")
        return results


class Game(NamedTuple):
    """Episodes of a JAX environment, in one program. A lane that finishes one takes the next."""

    env: Env
    spec: Spec
    episodes: int
    lanes: int
    greedy: bool

    def __call__(self, policy: PurePolicy, words: Array) -> tuple[Array, Array, Array]:
        """Each episode's return, length and success; and whether one was endless, or stuck."""
        env, spec, episodes, lanes = self.env, self.spec, self.episodes, self.lanes

        def begin(episode: Array) -> Any:
            fresh = (
                jnp.zeros((len(episode), policy.model.memory_size)),
                jnp.zeros((len(episode), 2)),
            )
            return *reset_all(env, spec, env_key(words[0], 0, episode)), *fresh

        def step(loop: Any) -> Any:
            time, episode, (states, obs, memory, totals), results, stuck = loop
            playing = episode < episodes
            stuck |= (spec.stuck(obs) & playing).any() if spec.obs.masks else False
            key = None if self.greedy else method_key(words[1], time)
            action, memory = policy.act(obs, memory, key)
            states, out = step_all(env, spec, states, action, env_keys(words[2], time, (lanes,)))
            totals += jnp.stack([out.reward, jnp.ones(lanes)], axis=1) * playing[:, None]
            ended = (out.terminated | out.truncated) & playing
            success = (out.info or {}).get("success", jnp.full(lanes, jnp.nan))
            row = jnp.column_stack([totals, success])
            results = results.at[jnp.where(ended, episode, episodes)].set(row, mode="drop")
            episode = jnp.where(ended, episode.max() + jnp.cumsum(ended), episode)
            going = states, out.obs, memory, totals
            if episodes > lanes:
                going = reset_where(env, ended, lambda lanes: begin(episode[lanes]), going)
            return time + 1, episode, going, results, stuck

        def too_long(loop: Any) -> Array:
            return loop[2][-1][:, 1].max() > LONGEST

        first = jnp.arange(lanes)
        loop: Any = 0, first, begin(first), jnp.zeros((episodes, 3)), False
        loop = jax.lax.while_loop(lambda x: (x[1] < episodes).any() & ~too_long(x), step, loop)
        return loop[3], too_long(loop), loop[4]


def _endless() -> EnvError:
    return EnvError(f"An episode has not ended after {LONGEST:,} steps. Set a time_limit.")
