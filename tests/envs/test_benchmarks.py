"""Procgen and Atari, and groups of simulators that step in turn."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest

import canter
from canter.envs import procgen
from canter.envs.groups import Groups
from canter.envs.pooled import EnvPool
from canter.envs.protocols import family_of
from tests.spy import Spy, spy_on, train, weights
from tests.tasks import Counter

backends = pytest.mark.parametrize("backend", ["gymnasium", "envpool"])
TINY = canter.PPO(encoder="flat", hidden=(2,), rollout=16, epochs=1, minibatches=1)


def atari(game, backend, num_envs=1, **kwargs):
    return canter.make_envs(f"ALE/{game}-v5", num_envs, backend=backend, env_kwargs=kwargs)


def random_steps(envs, count):
    random = np.random.default_rng(0)
    envs.reset(0)
    for _ in range(count):
        yield envs.step(random.integers(envs.action_space.n, size=envs.num_envs))


def test_families_are_told_by_their_ids():
    ids = ["canter/CoinRunMaze-v0", "CoinrunEasy-v0", "ALE/Pong-v5", "Pong-v5", "Ant-v5", Counter]
    assert list(map(family_of, ids)) == ["CoinRun", "Procgen", "Atari", "Atari", None, None]


@backends
def test_atari_gives_raw_rewards_and_stacks_that_move_by_one_frame(backend):
    with atari("SpaceInvaders", backend, frame_size=(42, 50)) as envs:
        assert envs.observation_space.shape == (4, 42, 50) and envs.stack == 4
        steps = list(random_steps(envs, 200))
    assert next(step.reward[0] for step in steps if step.reward[0]) in range(5, 35, 5)
    for before, step in pairwise(steps):
        np.testing.assert_array_equal(before.obs["obs"][:, 1:], step.next_obs["obs"][:, :-1])


def test_both_backends_give_colour_frames_alike():
    frames = []
    for backend in ("gymnasium", "envpool"):
        with atari("Breakout", backend, grayscale=False, frame_size=64) as envs:
            frames.append(list(random_steps(envs, 5))[-1].obs["obs"].astype(int))
    assert frames[0].shape == (1, 4, 64, 64, 3) and np.abs(frames[0] - frames[1]).mean() < 2


@backends
def test_lost_lives_are_ends_for_the_learner_while_the_game_and_its_score_go_on(backend):
    settings = {"env_kwargs": {"life_loss": True, "frame_size": 8}, "backend": backend}
    seen, run = spy_on(
        "ALE/Breakout-v5", Spy(encoder="flat", rollout=100), steps=900, num_envs=1, **settings
    )
    starts, row = np.flatnonzero(seen.first[:, 0]), run.metrics[-1]
    games = [slice(*ends) for ends in pairwise(starts)]
    assert len(games) == row["episodes"] >= 2
    assert [seen.terminated[game].sum() for game in games] == [5] * len(games)
    assert row["return_mean"] == pytest.approx(np.mean([seen.reward[game].sum() for game in games]))


@backends
def test_an_atari_result_records_its_protocol_and_is_cut_at_the_cap(backend):
    kwargs = {"sticky_actions": 0.1, "max_frames": 200, "frame_size": 8, "noop_max": 0}
    settings = {"backend": backend, "env_kwargs": kwargs}
    run = train(TINY, "ALE/Pong-v5", steps=32, num_envs=2, addons=["clip_reward"], **settings)
    score = canter.evaluate(run.policy, "ALE/Pong-v5", 3, **settings)
    assert score.deterministic and score.episodes == 3 and set(score.lengths) <= {49, 50}
    assert score.to_json()["protocol"].items() >= (kwargs | {"frame_skip": 4}).items()


def test_mistakes_are_named():
    for env, settings, message in [
        ("ALE/Pnog-v5", {}, "Did you mean 'Pong'"),
        ("ALE/Pong-v5", {"env_kwargs": {"sticky": 0}}, "sticky_actions"),
        (
            "CoinrunEasy-v0",
            {"env_kwargs": {"start_level": 2**30 - 1, "num_levels": 5}},
            "for tests",
        ),
        ("CoinrunEasy-v0", {"workers": 1}, "in threads"),
        (Counter, {"num_envs": 4, "env_groups": 2}, "set workers"),
        (Counter, {"num_envs": 3, "env_groups": 2, "workers": 2}, "must divide"),
    ]:
        with pytest.raises(canter.SettingError, match=message):
            canter.make_envs(env, **settings)


def test_envpool_resets_at_once_so_no_step_is_dropped_and_a_seed_repeats():
    with canter.make_envs("CartPole-v1", 4, backend="envpool") as envs:
        steps, again = (list(random_steps(envs, 100)) for _ in range(2))
    assert isinstance(envs, EnvPool) and all(step.valid is None for step in steps)
    starts = np.concatenate([step.obs["obs"][step.first] for step in steps])
    finals = np.concatenate([step.next_obs["obs"][step.terminated] for step in steps])
    assert len(starts) > 8 and np.abs(starts).max() <= 0.05 < np.abs(finals[:, 2]).min()
    np.testing.assert_array_equal(steps[-1].obs["obs"], again[-1].obs["obs"])


def test_all_16_procgen_games_step():
    assert len(procgen.RANGES) == 16
    for game in procgen.RANGES:
        with canter.make_envs(f"{game}Easy-v0") as envs:
            assert next(random_steps(envs, 1)).obs["obs"].shape == (1, 64, 64, 3)


def test_procgen_is_scored_on_levels_apart_from_trainings_and_normalised():
    settings = {"env_kwargs": {"num_levels": 3, "start_level": 10}, "time_limit": 150}
    for split, seeds in (("train", range(10, 13)), ("test", range(2**30, 2**31))):
        kwargs = settings["env_kwargs"] | {"split": split}
        with canter.make_envs("CoinrunEasy-v0", 32, env_kwargs=kwargs, env_groups=1) as envs:
            found = set(envs._envs.reset()[1]["level_seed"].tolist())
        assert all(seed in seeds for seed in found) and len(found) == min(len(seeds), 32)
    run = train(
        TINY, "CoinrunEasy-v0", steps=64, num_envs=4, env_groups=2, eval_every=0, **settings
    )
    score = canter.evaluate(run.policy, "CoinrunEasy-v0", 64, **settings)
    assert not score.deterministic and 0 < score.mean == pytest.approx(10 * score.success_rate)
    assert score.normalized == pytest.approx((score.mean - 5) / 5)
    assert score.train.to_json()["protocol"]["level_seeds"] == [10, 12]


def test_groups_step_in_turn_and_give_whole_rollouts(monkeypatch):
    calls = []
    for name in ("send", "receive"):
        method = getattr(Groups, name)

        def noting(self, *args, method=method, name=name):
            calls.append(f"{name[0]}{args[-1]}")
            return method(self, *args)

        monkeypatch.setattr(Groups, name, noting)
    settings = {"num_envs": 4, "workers": 2, "env_groups": 2, "steps": 48}
    seen, run = spy_on(partial(Counter, 4), Spy(memory="gru"), **settings)
    assert calls == (["s0", "s1"] + ["r0", "s0", "r1", "s1"] * 5 + ["r0", "r1"]) * 2
    counts = np.arange(12)[:, None] % 4 + np.zeros(4)
    np.testing.assert_array_equal(seen.obs["obs"][..., 0], counts)
    np.testing.assert_array_equal(seen.extras["saw"][..., 0] + 1, seen.reward)
    assert (seen.memory.any(-1) == (counts > 1)).all() and run.metrics[-1]["return_mean"] == 10
    assert len({lane.tobytes() for lane in seen.action.discrete.swapaxes(0, 1)}) == 4


def test_a_run_in_groups_learns_and_repeats():
    settings = {"backend": "envpool", "env_groups": 2, "steps": 20_000}
    runs = [train("ppo", "CartPole-v1", **settings) for _ in range(2)]
    np.testing.assert_array_equal(*(weights(run.policy) for run in runs))
    assert runs[0].metrics[-1]["return_mean"] > 60
