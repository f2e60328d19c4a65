import json
from pathlib import Path

import gymnasium
import jax
import jax.numpy as jnp
import minari
import numpy as np
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from scipy.stats import norm

import canter
from canter.core.actions import Action, Actions
from canter.ops.distributions import Hybrid
from canter.ops.likelihood import log_likelihood, uniform_log_likelihood
from tests.tabular import linear_policy

STORED = Path(__file__).parent / "stored"
FILES = "log.parquet", "log.npz", "log-v0"


class Busy(gymnasium.Env):
    """Has every kind of part, and notes what it showed and was given."""

    def __init__(self):
        camera, flags = Box(0, 255, (32, 32, 3), np.uint8), MultiBinary(3)
        deep = Tuple([Discrete(3, start=2**40), Box(-1, 1, (2,))])
        self.observation_space = Dict(Camera=camera, action_mask=flags, joint_0=deep)
        self.action_space = Dict(gear=Discrete(3, start=-1), turn=Box(10, 30, (2,)))
        self.steps = []

    def reset(self, *, seed=None, options=None):
        self.left = 2 + len(self.steps) % 3
        return self.show(), {}

    def show(self):
        self.obs = self.observation_space.sample() | {"action_mask": np.int8([1, 0, 1])}
        return self.obs

    def step(self, action):
        self.left -= 1
        self.steps.append({"obs": self.obs, "action": action, "next_obs": self.show()})
        return self.obs, float(self.left), not self.left, False, {}


@pytest.mark.parametrize("name", FILES)
def test_frames_and_every_other_part_come_back_exactly(name):
    env = Busy()
    env.observation_space.seed(0)
    found, log = canter.record(env, name, episodes=4), canter.read_log(name)
    steps = log.steps()
    played = jax.tree.map(lambda *rows: np.stack(rows), *env.steps[: found.steps])
    for column, expected in played.items():
        jax.tree.map(np.testing.assert_array_equal, steps[column], expected)
    assert (log.spec().obs.space, log.spec().actions.space) == (
        env.observation_space,
        env.action_space,
    )
    assert steps["terminated"].sum() == found.episodes == 4 and steps["terminated"][-1]
    assert set(steps["action"]["gear"]) == {-1, 1}
    np.testing.assert_allclose(steps["action_prob"], 1 / 2 / 20**2, rtol=1e-6)
    assert found.mean_return == log.facts["mean_return"]
    with pytest.raises(canter.StorageError, match="never overwritten"):
        canter.record(env, name)


@pytest.mark.parametrize("stored", sorted(STORED.glob("*/log*")), ids=lambda path: path.name)
def test_data_sets_of_every_stored_format_open_whole(stored):
    """tests/io/store.py wrote these. They must never be written again."""
    log, expected = canter.read_log(stored), json.loads(stored.with_name("steps.json").read_text())
    assert jax.tree.map(np.ndarray.tolist, log.steps()) == expected
    assert log.spec().actions.space == Box(-2, 2)


def cartpole_policy():
    task = gymnasium.make("CartPole-v1")
    gains = np.outer([0, 0, 1, 0], [-1, 1])
    return linear_policy(task.observation_space, task.action_space, gains)


@pytest.mark.parametrize("fused", [True, False])
def test_a_noisy_policy_is_logged_with_its_probabilities(fused):
    policy, env = (
        cartpole_policy(),
        "CartPole-v1" if fused else gymnasium.make_vec("CartPole-v1", 3),
    )
    found = canter.record(policy, "a.parquet", env, episodes=50, epsilon=0.3)
    table = pq.read_table(found).to_pydict()
    usual = policy(np.float32(table["obs"])) == table["action"]
    np.testing.assert_allclose(table["action_prob"], np.where(usual, 0.85, 0.15), rtol=1e-6)
    assert usual.mean() == pytest.approx(0.85, abs=0.03)
    assert (
        np.unique(table["episode"]).tolist() == list(range(50)) and sum(table["terminated"]) == 50
    )
    within = np.diff(table["episode"]) == 0
    assert (np.diff(table["step"])[within] == 1).all()
    assert (np.array(table["obs"][1:]) == table["next_obs"][:-1])[within].all()


def test_minari_opens_a_recording_and_steps_are_exact(run, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    found = run("record Pendulum-v1 --out team/swing-v0 --steps 450")
    assert (found["steps"], found["episodes"]) == (450, 3)
    theirs = minari.load_dataset("team/swing-v0")
    assert theirs.id == "team/swing-v0" and [len(x) for x in theirs] == [200, 200, 50]
    assert theirs[0].observations.shape == (201, 3)
    np.testing.assert_allclose(theirs[2].infos["action_prob"][1:], 0.25)
    assert canter.read_log("team/swing-v0").facts["unfinished"] == 1
    assert ".parquet or .npz" in run("record Pendulum-v1 --out log.csv", 2)["error"]
    assert "noise_std" in run("record CartPole-v1 --out a.npz --noise-std 1", 2)["error"]


def test_continuous_noise_has_a_density_inside_and_a_mass_at_the_bounds():
    task = gymnasium.make("Pendulum-v1")
    policy = linear_policy(task.observation_space, task.action_space, 0, 0.75)
    canter.record(policy, "a.npz", "Pendulum-v1", episodes=2, noise_std=0.25, epsilon=0.2)
    with np.load("a.npz") as arrays:
        action, chance = arrays["action"][:, 0], arrays["action_prob"]
    inside = 0.8 * norm.pdf(action, 1.5, 0.5) + 0.2 / 4
    np.testing.assert_allclose(chance, np.where(action == 2, 0.8 * norm.sf(1), inside), rtol=1e-4)
    assert 20 < (action == 2).sum() < 80
    assert not canter.record(policy, "b.npz", "Pendulum-v1", episodes=1).has_probabilities


@pytest.mark.parametrize("squash", ["clip", "tanh", "softsign"])
def test_likelihood_ratios_average_one(squash):
    """Under any policy that covers another, whatever the kinds of the parts."""
    half_open = Box(np.float32([-2, 0]), np.float32([6, np.inf]))
    actions = Actions(Tuple([MultiDiscrete([2, 3]), half_open, Box(-2, 3, (1,), np.int16)]))
    rows = np.ones((200_000, 1), np.float32)
    ours, theirs = (
        Hybrid(actions, rows * tilt * np.arange(5), rows * [tilt, -tilt, 0.2], jnp.log(std), squash)
        for tilt, std in ((0.3, jnp.full(3, 0.7)), (0.0, jnp.ones(3)))
    )
    played = actions.encode(actions.decode(jax.device_get(theirs.sample(jax.random.key(0)))))
    weigh = jax.jit(lambda x: jnp.exp(log_likelihood(ours, x) - log_likelihood(theirs, x)))
    ratio, own = (
        np.array(weigh(played)),
        actions.decode(jax.device_get(ours.sample(jax.random.key(1)))),
    )
    assert ratio.mean() == pytest.approx(1, abs=0.01)
    for part, expected in zip(actions.decode(played), own, strict=True):
        np.testing.assert_allclose(ratio @ part / len(rows), expected.mean(0), atol=0.03)


def test_uniform_whole_numbers_share_the_probability():
    actions = Actions(Box(-2, 3, (1,), np.int16))
    every = Action(*actions.encode(np.arange(-2, 4)[:, None]))
    np.testing.assert_allclose(np.exp(uniform_log_likelihood(actions, None, every)), 1 / 6, 1e-5)
