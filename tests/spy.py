"""A method that learns nothing, and keeps what a runner shows it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import canter


class Spy(canter.PPO):
    """Every batch that it is given goes into SEEN."""

    buffer: int | None = None

    def schedule(self, lanes):
        return canter.Schedule(self.rollout or 6, self.buffer, batch=64, updates_per_step=1 / 6)

    def init(self, model):
        return jnp.zeros(())

    def act(self, model, obs, memory, key, clock):
        action, memory, _ = super().act(model, obs, memory, key, clock)
        return action, memory, {"saw": obs["obs"]}

    def update(self, model, state, batch, key, clock):
        jax.debug.callback(lambda batch: SEEN.append(jax.tree.map(np.array, batch)), batch)
        return model, state + 1, {"updates": state + 1}


SEEN = []


def spy_on(env, agent=None, **settings):
    """Everything that the method was given, joined along time, and the run."""
    SEEN.clear()
    run = canter.train(agent or Spy(), env, **{"steps": 60, "progress": False, **settings})
    return jax.tree.map(lambda *parts: np.concatenate(parts), *SEEN), run


def weights(policy):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(policy.pure)])


def train(*args, **settings):
    """`canter.train` with no progress lines."""
    return canter.train(*args, progress=False, **settings)


# For a costly test, whose host case runs on request.
fused_then_host = pytest.mark.parametrize(
    "backend", ["native", pytest.param("gymnasium", marks=pytest.mark.slow)]
)
