"""Scoring a policy on whole episodes, in raw reward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from canter.analysis.measures import SUCCESS, Measures, missing
from canter.analysis.scores import Score
from canter.core.device import Program, choose_device, gpu_helps
from canter.core.env import Env, HostEnv
from canter.core.errors import EnvError
from canter.core.infos import numbers_in
from canter.core.keys import env_key, env_keys, method_key
from canter.core.policy import Policy, PurePolicy
from canter.core.seeds import derive_seed, seed_words
from canter.core.spec import Spec
from canter.envs.batched import reset_all, reset_where, step_all
from canter.envs.checks import NO_LEGAL_ACTION
from canter.envs.options import EnvOptions
from canter.envs.protocols import protocol_of
from canter.envs.sources import opened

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
    measures: Sequence[str] = (),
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
            judges.append((Evaluator(ready, episodes, seed, greedy, device, measures), rules))

        def score(policy: Policy) -> Score:
            scores = [replace(judge(policy), protocol=rules) for judge, rules in judges]
            return replace(scores[0], train=scores[1] if both else None)

        yield score


def on_split(options: Any, split: str) -> Any:
    return options.replace(env_kwargs=options.env_kwargs | {"split": split})


class Evaluator:
    """Scores policies, each on the same episodes.

    Every episode that starts is played to its end. Taking the first ones to finish would favour
    short episodes.
    """

    def __init__(
        self,
        env: Env | HostEnv,
        episodes: int,
        seed: int,
        greedy: bool,
        device: str = "auto",
        measures: Sequence[str] = (),
    ) -> None:
        self._env, self._episodes, self._seed = env, episodes, seed
        self._deterministic, self._device = greedy, device
        self._measures, self._programs = Measures(measures), dict[Any, Any]()
        self._words = np.stack([seed_words(seed, "evaluation", i) for i in range(3)])

    def __call__(self, policy: Policy) -> Score:
        env = self._env
        policy.spec.require_fit(env.observation_space, env.action_space)
        played = self._fused(policy, env) if isinstance(env, Env) else self._host(policy, env)
        returns, lengths, successes = np.array(played[0], float).T  # NaN if success is not reported
        won = None if np.isnan(successes).all() else successes > 0
        if won is None and self._measures.needs_success:
            raise missing(SUCCESS, len(returns), len(returns))
        measured = self._measures.finish(np.array(played[1]))
        return Score(returns, lengths.astype(int), self._deterministic, won, measures=measured)

    def _host(self, policy: Policy, envs: HostEnv) -> Sequence[Any]:
        n, measures = envs.num_envs, self._measures
        if policy.spec.images:
            policy = policy.on(choose_device(self._device, lambda: True))
        envs.noting, tally = measures.notes, measures.empty(n)
        owed = np.array([len(part) for part in np.array_split(range(self._episodes), n)])
        results: list[list[Any]] = [[] for _ in range(n)]
        obs, first = envs.reset(derive_seed(self._seed, "evaluation")), np.ones(n, bool)
        random = np.random.default_rng(seed_words(self._seed, "evaluation actions"))
        memory = np.zeros((n, policy.memory_size), np.float32)
        returns, lengths = np.zeros(n), np.zeros(n, int)
        while owed.any():
            memory[first], returns[first], lengths[first] = 0, 0, 0
            actions, memory = policy.act(obs, memory, None if self._deterministic else random)
            step = envs.step(actions)
            returns, lengths = returns + step.reward, lengths + 1
            if measures.keys:
                tally[first] = 0
                tally = measures.add(
                    tally, np.nan if step.noted is None else step.noted, step.reward
                )
            for lane in np.flatnonzero((step.terminated | step.truncated) & (owed > 0)):
                success = np.nan if step.success is None else step.success[lane]
                results[lane].append(((returns[lane], lengths[lane], success), tally[lane].copy()))
                owed[lane] -= 1
            if lengths.max() > LONGEST:
                raise endless()
            obs, first = step.obs, step.first
        return list(zip(*(episode for lane in results for episode in lane), strict=True))

    def _fused(self, policy: Policy, env: Env) -> Sequence[Any]:
        leaves, structure = jax.tree.flatten(jax.tree.map(np.asarray, policy.pure))
        kind = structure, tuple(leaf.shape for leaf in leaves)
        if kind not in self._programs:
            weights = sum(leaf.size for leaf in leaves)
            device = choose_device(self._device, lambda: gpu_helps(weights, 0))
            costly = device.platform == "cpu" and (env.costly_reset or policy.spec.images)
            lanes = min(self._episodes, IMAGE_LANES if costly else MOST_LANES)
            game = Game(
                env, policy.spec, self._episodes, lanes, self._deterministic, self._measures
            )
            play = Program(
                lambda x, w: game(jax.tree.unflatten(structure, x), w), device, leaves, self._words
            )
            self._programs[kind] = play.compile().result()
        results, too_long, stuck = self._programs[kind](leaves, self._words)
        if too_long:
            raise endless()
        if stuck or not np.isfinite(np.asarray(results[0])[:, 0]).all():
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
    measures: Measures = Measures(())

    def __call__(self, policy: PurePolicy, words: Array) -> tuple[Any, Array, Array]:
        """Each episode's return, length and success, and its measures' totals; and whether one
        was endless, or stuck.
        """
        env, spec, episodes, lanes, _, measures = self

        def begin(episode: Array) -> Any:
            fresh = (
                jnp.zeros((len(episode), policy.model.memory_size)),
                jnp.asarray(measures.empty(len(episode))),
                jnp.zeros((len(episode), 2)),
            )
            return *reset_all(env, spec, env_key(words[0], 0, episode)), *fresh

        def step(loop: Any) -> Any:
            time, episode, (states, obs, memory, tally, totals), results, stuck = loop
            playing = episode < episodes
            stuck |= (spec.stuck(obs) & playing).any() if spec.obs.masks else False
            key = None if self.greedy else method_key(words[1], time)
            action, memory = policy.act(obs, memory, key)
            states, out = step_all(env, spec, states, action, env_keys(words[2], time, (lanes,)))
            totals += jnp.stack([out.reward, jnp.ones(lanes)], axis=1) * playing[:, None]
            ended = (out.terminated | out.truncated) & playing
            info = out.info or {}
            success = info.get("success", info.get("is_success", jnp.full(lanes, jnp.nan)))
            if measures.keys:
                noted = numbers_in(info, measures.notes, (lanes,), jnp)
                tally = measures.add(tally, noted, out.reward, jnp)
            rows, at = (
                (jnp.column_stack([totals, success]), tally),
                jnp.where(ended, episode, episodes),
            )
            results = jax.tree.map(lambda x, row: x.at[at].set(row, mode="drop"), results, rows)
            episode = jnp.where(ended, episode.max() + jnp.cumsum(ended), episode)
            going = states, out.obs, memory, tally, totals
            if episodes > lanes:
                going = reset_where(env, ended, lambda lanes: begin(episode[lanes]), going)
            return time + 1, episode, going, results, stuck

        def too_long(loop: Any) -> Array:
            return loop[2][-1][:, 1].max() > LONGEST

        first, results = jnp.arange(lanes), (np.zeros((episodes, 3)), measures.empty(episodes))
        loop: Any = 0, first, begin(first), results, False
        loop = jax.lax.while_loop(lambda x: (x[1] < episodes).any() & ~too_long(x), step, loop)
        return loop[3], too_long(loop), loop[4]


def endless() -> EnvError:
    return EnvError(f"An episode has not ended after {LONGEST:,} steps. Set a time_limit.")
