import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete, Tuple
from scipy import stats

from canter.core.actions import Action, Actions
from canter.ops.distributions import EpsilonGreedy, Hybrid, joint_index

KEY, N = jax.random.key(0), 20_000


def hybrid(space, logits=(), mean=(), log_std=0.0, squash="clip", mask=None):
    logits, mean = (jnp.tile(jnp.array(x, float), (N, 1)) for x in (logits, mean))
    return Hybrid(Actions(space), logits, mean, jnp.full(mean.shape[1], log_std), squash, mask)


def test_a_uniform_policy_over_a_grid_of_choices():
    policy = hybrid(MultiDiscrete([[2, 3], [4, 5]]), np.zeros(14))
    action = policy.sample(KEY)
    assert policy.entropy()[0] == pytest.approx(math.log(120))
    np.testing.assert_allclose(policy.log_prob(action), -math.log(120), rtol=1e-5)
    assert len(np.unique(action.discrete, axis=0)) == 120


def test_mixed_actions_follow_their_probabilities():
    space = Tuple([Discrete(3), Box(-1, 1, (1,))])
    policy = hybrid(space, np.log([0.2, 0.3, 0.5]), [0.4], math.log(0.5))
    draw = policy.draw(KEY)
    np.testing.assert_allclose(np.bincount(draw.discrete[:, 0]) / N, [0.2, 0.3, 0.5], atol=0.015)
    expected = np.log([0.2, 0.3, 0.5])[draw.discrete[:, 0]]
    expected += stats.norm(0.4, 0.5).logpdf(draw.continuous[:, 0])
    np.testing.assert_allclose(policy.log_prob(draw), expected, atol=1e-4)
    assert policy.entropy()[0] == pytest.approx(-expected.mean(), abs=0.03)
    assert abs(np.corrcoef(draw.discrete[:, 0], draw.continuous[:, 0])[0, 1]) < 0.03


@pytest.mark.parametrize("squash", ["tanh", "softsign"])
def test_a_squashed_density_matches_its_samples(squash):
    policy = hybrid(Box(-5, 5, (1,)), mean=[0.3], squash=squash)
    action, log_prob = policy.sample_with_log_prob(KEY)
    inside = np.abs(action.continuous[:, 0]) < 0.5  # an interval of length 1
    assert np.mean(inside * np.exp(-log_prob)) == pytest.approx(1, abs=0.03)
    assert np.isfinite(
        hybrid(Box(-5, 5, (1,)), mean=[80], squash=squash).sample_with_log_prob(KEY)[1]
    ).all()


def test_masked_options_are_never_drawn_and_gradients_stay_finite():
    space, mask = MultiDiscrete([2, 3]), jnp.array([False, True, True, False, True])
    logits = [9.0, 0.0, 0.0, 9.0, 0.0]
    policy = hybrid(space, logits, mask=mask)
    assert np.unique(policy.sample(KEY).discrete, axis=0).tolist() == [[1, 0], [1, 2]]
    assert policy.entropy()[0] == pytest.approx(math.log(2))
    slope = jax.grad(lambda x: hybrid(space, x, mask=mask).entropy().mean())(jnp.array(logits))
    assert np.isfinite(slope).all()


def test_epsilon_greedy_explores_among_legal_joint_actions():
    actions, mask = Actions(MultiDiscrete([2, 3])), jnp.array([True, True, True, True, False])
    policy = EpsilonGreedy(actions, jnp.tile(jnp.arange(6.0), (N, 1)), 0.4, mask)
    assert policy.mode().discrete[0].tolist() == [1, 1]
    shares = np.bincount(joint_index(actions, policy.sample(KEY)), minlength=6) / N
    np.testing.assert_allclose(shares, [0.1, 0.1, 0, 0.1, 0.7, 0], atol=0.015)
    assert shares[2] == shares[5] == 0
    assert joint_index(actions, Action(jnp.array([1, 2]), None)) == 5
