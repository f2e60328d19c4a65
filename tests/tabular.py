"""A small task whose values are known exactly, and policies whose weights are set by hand."""

import numpy as np
from gymnasium.spaces import Discrete

import canter
from canter.core.policy import policy_shapes
from canter.core.trees import filled, named

STATES = 5
# The second action mostly moves up a chain, and the first down. Either may end the episode.
UP, END = np.array([0.2, 0.8]), np.array([0.02, 0.05])
REWARD = np.array([[0.1, 0.0], [0.2, 0.1], [0.3, 0.5], [0.6, 0.8], [1.0, 1.2]])
NOISE = 0.3


def linear_policy(observations, actions, weight, bias=0.0, **settings):
    """Its logits, and then its means, are `obs @ weight + bias`."""
    agent = canter.Reinforce(hidden=(), **settings)
    spec = agent.spec(observations, actions)
    shapes = policy_shapes(agent, (), spec)
    arrays = {name: np.zeros(x.shape, x.dtype) for name, x in named(shapes).items()}
    arrays["model.actor.heads.0.layers.0.weight"] += np.float32(weight)
    arrays["model.actor.heads.0.layers.0.bias"] += np.float32(bias)
    arrays["model.log_std"] += np.float32(np.log(agent.initial_std))
    return canter.Policy(filled(shapes, arrays), spec)


def chances(up):
    """Of both actions in each state, from that of the second."""
    up = np.broadcast_to(up, STATES)
    return np.stack([1 - up, up], axis=1)


def policy(up):
    return linear_policy(Discrete(STATES), Discrete(2), np.log(chances(up) + 1e-12))


def exact(up, horizon, gamma=1.0):
    value, state = np.zeros(STATES), np.arange(STATES)
    for _ in range(horizon):
        above, below = value[np.minimum(state + 1, STATES - 1)], value[np.maximum(state - 1, 0)]
        ahead = (1 - END) * (UP * above[:, None] + (1 - UP) * below[:, None])
        value = (chances(up) * (REWARD + gamma * ahead)).sum(1)
    return value[:2].mean()


def play(up, episodes, horizon, seed):
    """A log, as arrays. Episodes start in one of the two lowest states."""
    random, table, rows = np.random.default_rng(seed), chances(up), []
    episode, state = np.arange(episodes), random.integers(2, size=episodes)
    for step in range(horizon):
        draws = random.random((3, len(state)))
        action = (draws[0] < table[state, 1]).astype(int)
        after = np.clip(state + 2 * (draws[1] < UP[action]) - 1, 0, STATES - 1)
        ended = draws[2] < END[action]
        rows.append(
            {
                "episode": episode,
                "step": np.full(len(state), step),
                "obs": state,
                "action": action,
                "reward": REWARD[state, action] + NOISE * random.standard_normal(len(state)),
                "terminated": ended,
                "truncated": ~ended & (step == horizon - 1),
                "next_obs": after,
                "action_prob": table[state, action],
            }
        )
        episode, state = episode[~ended], after[~ended]
    return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
