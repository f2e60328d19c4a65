"""TRPO's and ACKTR's curvature, against Fisher matrices that are written out in full."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from jax.flatten_util import ravel_pytree

import canter
from canter.agents.policy_gradient import log_prob_of
from canter.nets.curvature import decompose, measure, solve
from canter.nets.layers import Dense
from canter.nets.spatial import convolve, windows
from tests.spy import train
from tests.tasks import Anything
from tests.test_conformance import small


def test_trpo_steps_along_the_natural_gradient_and_within_its_limit():
    agent = canter.TRPO(hidden=(3,), cg_steps=60, damping=0.01)
    spec = canter.Spec(Box(-1, 1, (2,)), Dict(a=Discrete(3), b=Box(-1, 1, (1,))))
    keys = jax.random.split(jax.random.key(0), 4)

    @jax.jit
    def compare(sign):
        actor = agent.actor(spec, keys[0])
        obs, no = {"obs": jax.random.normal(keys[1], (1, 64, 2))}, jnp.zeros((1, 64), bool)
        batch = canter.Trajectory(obs, None, None, obs, no, no, no, jnp.zeros((1, 64, 0)), {})
        old = actor.along(batch)
        draw, advantage = old.draw(keys[2]), jax.random.normal(keys[3], (1, 64))
        batch = batch._replace(action=draw, extras={"draw": draw.continuous})

        def loss(actor):
            return -jnp.mean(advantage * log_prob_of(actor.along(batch), batch)), {}

        weights, unravel = ravel_pytree(actor)
        slope = jax.grad(lambda w: loss(unravel(w))[0])(weights)
        step, metrics = agent.natural_step(actor, loss, batch, 0.01, unravel(sign * slope))

        def kl(weights):
            return old.kl(unravel(weights).along(batch)).mean()

        exact = jnp.linalg.solve(jax.hessian(kl)(weights) + 0.01 * jnp.eye(len(slope)), slope)
        step = ravel_pytree(step)[0]
        return step, exact, kl(weights - step), metrics

    step, exact, kl, metrics = compare(1.0)
    assert step @ exact / np.linalg.norm(step) / np.linalg.norm(exact) > 0.999
    assert 0.003 < kl <= 0.01
    assert metrics["kl"] == pytest.approx(float(kl), rel=1e-3) and metrics["gain"] > 0
    for uphill_or_flat in (-1.0, 0.0):  # the line search finds no gain, so nothing moves
        step, *_, metrics = compare(uphill_or_flat)
        assert not step.any() and metrics["step_share"] == 0


def test_kronecker_factors_invert_the_fisher_matrix_where_they_are_exact():
    """That is so for a linear layer whose outputs' gradients do not depend on its inputs."""
    random = np.random.default_rng(0)
    x, g = random.normal(1, [1, 5, 0.5], (6, 3)), random.normal(0, [1, 3], (5, 2))
    x, g = np.repeat(x, 5, 0), np.tile(g, (6, 1))
    model = {"layer": Dense(jnp.zeros((3, 2)), jnp.zeros(2)), "other": jnp.zeros(1)}
    slope = jax.tree.map(lambda w: jnp.array(random.normal(size=w.shape)), model)

    @jax.jit
    def natural(slope):
        curvature = measure(model, lambda m: (m["layer"](x) * g).sum() + 6 * m["other"][0], 30)
        return solve(decompose(curvature), slope, 0.1)

    each = np.einsum("ni,nj->nij", np.column_stack([x, np.ones(30)]), g).reshape(30, 8)
    exact = np.linalg.solve(each.T @ each / 30 + 0.1 * np.eye(8), ravel_pytree(slope["layer"])[0])
    found = natural(slope)
    np.testing.assert_allclose(ravel_pytree(found["layer"])[0], exact, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(found["other"], slope["other"] / (36 / 30 + 0.1), rtol=1e-5)


@pytest.mark.parametrize(("size", "margin"), [(1, 0), (2, 0), (3, 1)])
def test_a_convolution_is_its_windows_times_its_matrix(size, margin):
    random = np.random.default_rng(0)
    x, weight = (jnp.array(random.normal(size=s)) for s in [(2, 5, 4, 3), (size * size * 3, 2)])
    found = windows(x, size, margin) @ weight
    np.testing.assert_allclose(found, convolve(x, weight, size, margin), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trpo", "acktr", "impala", "acer", "pqn", "rainbow", "es", "ga"])
def test_images_with_noisy_add_ons(name):
    agent = small(name, dropout=0.1, population=4, episodes=1)
    env = Anything(Box(0, 255, (16, 16, 3), np.uint8))
    run = train(agent, env, steps=128, addons=["netrand", "cutout"], log_norms=True)
    assert canter.evaluate(canter.load(run), env, 2).mean == 5


@pytest.mark.parametrize(
    ("agent", "message"),
    [
        (canter.TRPO(share_encoder=True), "outside TRPO's trust region"),
        (canter.ACKTR(optimizer="adam"), "Use optimizer=momentum or sgd"),
        (canter.DQN(burn_in=2), "Set memory=gru"),
        (canter.Rainbow(value_range=(1, 1)), "is empty"),
        (canter.ES(population=7), "must be even"),
        (canter.GA(population=4, elites=4), "parents <= elites < population"),
        (canter.TD3(), "TD3 needs continuous actions"),
    ],
)
def test_settings_that_cannot_work_are_refused(agent, message):
    with pytest.raises(canter.SettingError, match=message):
        train(agent, Anything)
