import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import canter
from canter import BestProgress, ClipReward, PadActions, RandomActions, ScaleReward, StickyActions
from canter.envs.as_gymnasium import Single
from tests.spy import spy_on, train
from tests.tasks import Anything, OneLegal

both = pytest.mark.parametrize("fused", [True, False])
REWARDS = [2.0, -3.0, 1.0, 4.0, -1.0]


class Echo(canter.Env):
    """Observes the action that it got, for five steps."""

    def __init__(self, space):
        self.observation_space = self.action_space = space
        self.start = space.sample()

    def reset(self, key):
        return jnp.array(0), jax.tree.map(jnp.asarray, self.start)

    def step(self, time, action, key):
        return time + 1, canter.Step(action, jnp.array(REWARDS)[time], time == 4)


def played(wrapper, space, fused, actions, episodes=1, seed=0):
    """What the inner environment got, and the rewards, each [episode, step]."""
    env = Single(wrapper(Echo(space))) if fused else wrapper(Single(Echo(space)))
    steps = []
    for episode in range(episodes):
        env.reset(seed=None if episode else seed)
        assert all(map(env.action_space.contains, actions))
        steps.append([env.step(action)[:2] for action in actions])
    return [np.array([[step[part] for step in one] for one in steps]) for part in (0, 1)]


@both
def test_sticky_actions_repeat_the_last_one_taken_within_an_episode(fused):
    got, _ = played(StickyActions(0.25), Discrete(5, start=1), fused, [1, 2, 3, 4, 5], 400)
    stuck = got[:, 1:] != [2, 3, 4, 5]
    assert (got[:, 0] == 1).all()
    assert (got[:, 1:] == got[:, :-1])[stuck].all()
    assert stuck.mean() == pytest.approx(0.25, abs=0.04)
    again, other = (
        played(StickyActions(), Discrete(5, start=1), fused, [1, 2, 3, 4, 5], 9, s)[0]
        for s in (0, 1)
    )
    assert (again == got[:9]).all() and (other != got[:9]).any()


@both
def test_random_actions_are_uniform_over_a_nested_space(fused):
    space = Dict(pick=MultiDiscrete([4], start=[-1]), push=Box(10, 20, (1,)))
    action = {"pick": np.array([0]), "push": np.float32([10])}
    got = played(RandomActions(0.4), space, fused, [action] * 5, 300)[0].ravel()
    random = [one for one in got if one["push"] != 10]
    assert all(map(space.contains, got))
    assert len(random) / len(got) == pytest.approx(0.4, abs=0.04)
    np.testing.assert_allclose(
        np.bincount([one["pick"][0] + 1 for one in random]) / len(random), 0.25, atol=0.06
    )
    assert np.mean([one["push"] for one in random]) == pytest.approx(15, abs=0.4)


@both
def test_padding(fused):
    got, _ = played(PadActions(3, like=1), Discrete(2, start=5), fused, [5, 6, 7, 9])
    assert got.tolist() == [[5, 6, 6, 6]]
    got, _ = played(PadActions(2), Box(0, 9, (1,)), fused, [np.float32([1, 2, 3])])
    assert got.tolist() == [[[1]]]


PAID = [
    (ScaleReward(factor=0.5), [1, -1.5, 0.5, 2, -0.5]),
    (ClipReward(clip=2), [2, -2, 1, 2, -1]),
    (BestProgress(), [2, 0, 0, 2, 0]),
]


@both
@pytest.mark.parametrize(("wrapper", "paid"), PAID)
def test_rewards_of_a_wrapped_environment(wrapper, paid, fused):
    assert played(wrapper, Discrete(2), fused, [0] * 5, 2)[1].tolist() == [paid] * 2


@pytest.mark.parametrize("backend", ["native", "gymnasium"])
def test_in_a_run_they_change_what_is_learned_and_scores_stay_raw(backend):
    wrappers = "best_progress, scale_reward(factor=0.5), sticky_actions(1), pad_actions(2)"
    env = Echo(Box(0, 1, (1,)))
    seen, run = spy_on(env, wrappers=wrappers, backend=backend, num_envs=1, eval_every=60)
    assert run.runner == {"native": "fused", "gymnasium": "host"}[backend]
    assert seen.reward.ravel().tolist() == [1, 0, 0, 1, 0] * 12
    assert run.metrics[-1]["return_mean"] == run.metrics[-1]["eval_return"] == sum(REWARDS)
    assert run.policy.action_space.shape == (3,)
    assert not np.diff(seen.next_obs["obs"].reshape(12, 5)).any()


def test_a_run_stores_them_as_data(run, tmp_path, monkeypatch):
    flags = "--steps 32 --num-envs 2 --rollout 1 --preset no --out a"
    trained = run(
        f"train linucb MaxComponent-v0 {flags} --set 'wrappers=random_actions(1),pad_actions'"
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # nothing is trusted
    assert trained["runner"] == "fused"
    assert "random_actions(epsilon=1)" in (tmp_path / "a/run.json").read_text()
    assert run("resume a --steps 600")["steps"] == 600
    assert run("eval a --episodes 1000")["mean"] == pytest.approx(0.5, abs=0.05)


def test_workers_take_them_without_jax():
    with canter.make_envs(Anything, workers=1, wrappers=[StickyActions(), PadActions(2)]) as envs:
        envs.reset(0)
        envs.step(np.array([3]))
        assert envs.call(0, "actions") == [0] and not envs.call(0, "has_jax")


@pytest.mark.parametrize(
    ("env", "wrappers", "message"),
    [
        (Anything, "stiky_actions", "Did you mean 'sticky_actions'"),
        (Anything, "sticky_actions(2)", "probability must be a number from 0 to 1"),
        (Anything, "sticky_actions(p=1)", r"Write it as sticky_actions\(probability=0.25\)"),
        (Anything, "pad_actions(1, like=2)", "like must be a whole number from 0 to 1"),
        (Echo(MultiDiscrete([2])), "pad_actions", "needs a Discrete or a flat Box"),
        (Echo(Box(0, np.inf)), "random_actions", "needs bounded actions"),
        (OneLegal, "random_actions", "mask forbids"),
        (OneLegal(in_obs=False), "sticky_actions", "mask forbids"),
    ],
)
def test_mistakes(env, wrappers, message):
    with pytest.raises(canter.SettingError, match=message):
        train("ppo", env, wrappers=wrappers)


def test_they_wrap_gymnasiums_own_environments():
    env = RandomActions(0.5)(StickyActions()(gymnasium.make("CartPole-v1")))
    assert (env.reset(seed=1)[0] == gymnasium.make("CartPole-v1").reset(seed=1)[0]).all()
    assert [env.step(1)[1] for _ in range(5)] == [1] * 5
