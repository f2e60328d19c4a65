import os
import time
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from gymnasium.spaces import Box, Discrete

import canter
from canter.envs import worker
from tests.spy import Spy, spy_on, train
from tests.tasks import Anything, Counter, Faulty, Licensed


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= before


def licences(ledger="ledger"):
    return np.cumsum([int(line) for line in Path(ledger).read_text().split()])


def test_workers_start_after_jax_from_a_notebook_class_and_do_not_import_it():
    jnp.ones(3).sum().block_until_ready()

    class InCell(Anything):
        def scale(self, x, by=1):
            return x * by

    with canter.make_envs(InCell, 4, workers=4) as envs:
        assert len({envs.call(i, "pid") for i in range(4)} - {os.getpid()}) == 4
        assert envs.call(2, "scale", 3, by=2) == 6
        assert train(Spy(), envs, steps=48).steps == 48
        assert not envs.call(0, "has_jax")  # and the user's batch is still open


@pytest.mark.parametrize("workers", [0, 2])
def test_a_call_reaches_one_simulator_only(workers):
    with canter.make_envs(Counter, 4, workers=workers) as envs:
        envs.call(3, "__setattr__", "length", 9)
        assert [envs.call(i, "length") for i in range(4)] == [3, 3, 3, 9]
        with pytest.raises(canter.SettingError, match="Did you mean 'length'"):
            envs.call(0, "lenght")
        with pytest.raises(canter.SettingError, match="no environment 4"):
            envs.call(4, "length")


def test_every_lane_of_every_seed_has_its_own_repeatable_stream():
    def starts(seed, workers):
        seen, _ = spy_on(Anything, num_envs=8, workers=workers, seed=seed, steps=48)
        return seen.obs["obs"][0, :, 0].tolist()

    assert starts(0, 2) == starts(0, 0)
    assert len({*starts(0, 0), *starts(1, 0)}) == 16


@pytest.mark.parametrize(("pause", "in_workers"), [(0, False), (0.06, True)])
def test_slow_simulators_go_to_workers_by_default(pause, in_workers, monkeypatch):
    monkeypatch.setattr("canter.envs.sources.SLOW_STEP", 0.05)  # beyond a busy machine's delays
    with canter.make_envs(partial(Licensed, "ledger", pause), 3) as envs:
        assert [envs.call(i, "pid") != os.getpid() for i in range(3)] == [in_workers] * 3
    assert (licences().max(), licences()[-1]) == (3, 0)


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({}, 1),
        ({"num_envs": 3}, 3),
        ({"num_envs": 3, "workers": 2}, 3),
        ({"num_envs": 2, "seeds": 2}, 2),
        ({"num_envs": 2, "eval_every": 12, "eval_envs": 1}, 3),
    ],
)
def test_no_more_simulators_than_were_asked_for(options, most):
    train(Spy(), partial(Licensed, "ledger"), steps=24, **options)
    assert (licences().max(), licences()[-1]) == (most, 0)


def test_evaluation_takes_no_licence_unasked():
    with pytest.raises(canter.SettingError, match="eval_envs=1"):
        train(Spy(), partial(Licensed, "ledger"), eval_every=10)
    canter.evaluate(train(Spy(), Anything, steps=6).policy, partial(Licensed, "ledger"), 5)
    assert licences().tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("how", "workers", "message"),
    [
        ("raise", 0, "raised RuntimeError: the boiler burst"),
        ("raise", 2, "raised RuntimeError: the boiler burst"),
        ("exit", 2, "died in step with status 7"),
        ("hang", 2, "did not finish step in 2 s"),
    ],
)
def test_a_failed_simulator_is_named_and_replaced(how, workers, message, caplog):
    make = partial(Faulty, how, once="failed")
    seen, run = spy_on(make, num_envs=2, workers=workers, step_timeout=2, steps=120)
    assert caplog.messages[0].startswith(("Environment 0 (in ", "Environment 1 (in "))
    assert f"{message}" in caplog.text
    assert (run.steps, run.metrics[-1]["restarts"]) == (120, 1)
    np.testing.assert_array_equal(seen.next_obs["obs"], seen.obs["obs"] + 1)
    np.testing.assert_array_equal(seen.truncated, seen.reward == 10)
    assert not seen.terminated.any()
    assert seen.first[3].sum() == 1  # the new simulator's episode, where step 4 would have been
    assert run.metrics[-1]["return_min"] == 55


@pytest.mark.parametrize("workers", [0, 1])
def test_a_fault_that_repeats_stops_with_its_own_traceback(workers):
    with pytest.raises(canter.SimulatorError, match="3 times in a row") as caught:
        train(Spy(), Faulty, workers=workers, out="run")
    assert 'raise RuntimeError("the boiler burst")' in caught.value.trace
    assert canter.load("run")


def test_an_occasional_fault_never_stops_a_run():
    assert train(Spy(), partial(Faulty, at=15), steps=120).metrics[-1]["restarts"] == 8


def test_the_timeout_is_for_each_step_not_for_a_rollout():
    make = partial(Faulty, at=0, pause=0.4)
    run = train(Spy(), make, workers=1, step_timeout=2, steps=6)
    assert run.metrics[-1]["restarts"] == 0


def test_closing_ends_a_hung_worker(monkeypatch):
    monkeypatch.setattr(worker, "GRACE", 0.1)
    envs = canter.make_envs(partial(Faulty, "hang", at=1), 1, workers=1)
    envs.reset(0)
    envs._hosts[0].send("step", [0])
    time.sleep(0.2)
    (child,) = (p for p in psutil.Process().children() if "canter.envs.worker" in str(p.cmdline()))
    envs.close()
    assert not child.is_running()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("how", "message"),
    [("nan", "the reward is NaN"), ("nan_obs", "holds nan"), ("shape", r"shape \(2,\)")],
)
def test_a_bad_value_is_reported_where_it_arose(how, message, workers):
    with canter.make_envs(partial(Faulty, how, at=0), 4, workers=workers) as envs:
        envs.call(2, "__setattr__", "at", 37)
        with pytest.raises(canter.EnvError, match=f"Environment 2 .* at step 37: .*{message}"):
            train(canter.PPO(rollout=8), envs, out="run", addons=["normalize_obs"])
    policy = canter.load("run")
    assert np.isfinite(policy.value([1.0]))
    assert policy.pure.stats["NormalizeObs"]["obs"].count == 32 * 4


def test_a_fraction_in_an_integer_space_fails_at_once():
    env = Anything(Box(0, 255, (1,), np.uint8))
    env.step = lambda action: (np.array([0.7], np.float32), 0.0, False, False, {})
    with pytest.raises(canter.EnvError, match=r"at step 1: .*float32.*uint8"):
        train(Spy(), env)


def test_leaving_a_box_is_reported_once(caplog):
    env = Counter()
    env.observation_space = Box(0, 1, (1,))
    train(Spy(), env, steps=60)
    assert caplog.text.count("leaves its bounds") == 1


def test_the_old_gym_interface_is_explained():
    env = Anything(Discrete(2))
    env.step = lambda action: (0, 0.0, False, {})
    with pytest.raises(canter.EnvError, match="terminated, truncated"):
        train(Spy(), env)
