import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter import DQN, PPO, Clock, Linear, Piecewise, Staircase
from canter.core.parsing import parse_call


def test_an_unknown_setting_suggests_the_nearest():
    with pytest.raises(canter.SettingError, match="Did you mean 'learning_rate'"):
        PPO(learnig_rate=1)


def test_agents_are_frozen_and_compare_by_value():
    assert PPO(hidden=[8, 8], gamma=1) == PPO(hidden=(8, 8), gamma=1.0) != PPO()
    with pytest.raises(dataclasses.FrozenInstanceError):
        PPO().gamma = 0.5


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("learning_rate", "1e-3", 0.001),
        ("learning_rate", "Linear(1e-3, 0, until=0.5)", Linear(1e-3, 0, 0.5)),
        ("hidden", "64,32", (64, 32)),
        ("hidden", "[64, 32]", (64, 32)),
        ("hidden", "64", (64,)),
        ("hidden", "[]", ()),
        ("epochs", "1e1", 10),
        ("epochs", np.int64(3), 3),
        ("memory", "None", None),
        ("memory", "LSTM", "lstm"),
        ("normalize_advantage", "False", False),
        ("critic_keys", "a, b", ("a", "b")),
        ("max_grad_norm", "null", None),
        ("action_range", "-2,2", (-2.0, 2.0)),
    ],
)
def test_text_is_read_by_the_settings_type(name, text, value):
    assert getattr(PPO(**{name: text}), name) == value


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("gamma", 1.5, "gamma must be a number from 0 to 1, not 1.5"),
        ("gamma", "0,9", "gamma must be a number"),
        ("gamma", float("nan"), "gamma must be"),
        ("epochs", 2.5, "whole number of at least 1"),
        ("epochs", True, "whole number"),
        ("hidden", (8, 0), "hidden must be a list"),
        ("learning_rate", -1, "at least 0, or a schedule"),
        ("learning_rate", "linear(1, -1)", "at least 0"),
        ("learning_rate", "lineal(1, 0)", "Did you mean 'linear'"),
        ("learning_rate", "linear(1", "Cannot read"),
        ("learning_rate", "piecewise([1, 0], [1, 2])", "rising point"),
        ("memory", "rnn", "Choose from: None, gru, lstm"),
        ("activation", "rellu", "Did you mean 'relu'"),
    ],
)
def test_a_bad_value_says_what_is_expected(name, value, message):
    with pytest.raises(canter.SettingError, match=message):
        PPO(**{name: value})


@given(
    st.sampled_from(["learning_rate", "hidden", "memory", "epochs", "action_range", "critic_keys"]),
    st.lists(st.sampled_from([*"()[],=-. 01e'\0", "linear", "piecewise", "staircase", "until"])),
)
def test_any_text_is_read_or_refused(name, pieces):
    try:
        agent = PPO(**{name: "".join(pieces)})
    except canter.SettingError as error:
        assert "\n" not in str(error)
    else:
        assert PPO.from_json(json.loads(json.dumps(agent.to_json())), False, {}) == agent


@pytest.mark.parametrize(
    ("curve", "values"),
    [
        (Linear(1, 0), [1, 0.75, 0.5, 0]),
        (Linear(1, 0.2, until=0.5), [1, 0.6, 0.2, 0.2]),
        (Linear(1, 0, until=500), [1, 0.5, 0, 0]),
        (Staircase(1, 0.5, every=0.4), [1, 1, 0.5, 0.25]),
        (Staircase(1, 0.1, every=250), [1, 0.1, 0.01, 1e-4]),
        (Piecewise([0, 0.5, 1], [0, 1, 0.5]), [0, 0.5, 1, 0.5]),
        (Piecewise([200, 300], [1, 0]), [1, 0.5, 0, 0]),
    ],
)
def test_curves(curve, values):
    found = [Clock(step, 1000.0).read(curve) for step in (0.0, 250.0, 500.0, 1000.0)]
    np.testing.assert_allclose(found, values, rtol=1e-5)
    assert DQN(epsilon=str(curve)).epsilon == curve


@pytest.mark.parametrize("path", ["runs/vae", "/a b/c-0109", "~/x=1", "'a, b)'", "1e-3x"])
def test_a_call_takes_a_path_as_it_is_written(path):
    found = parse_call(f"name([1, 2], run={path}, deep = yes, rate=linear(1, 0),)")
    assert found == (
        "name",
        [[1, 2]],
        {"run": path.strip("'"), "deep": True, "rate": "linear(1, 0)"},
    )
