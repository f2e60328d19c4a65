import json
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import canter
from canter.catalogue import METHODS
from canter.config import Plan
from canter.presets import presets

TOML = """method = "dqn"
env = "Pendulum-v1"
steps = 2_000
learning_rate = 1e-3
hidden = [8, 4]
epsilon = "linear(1, 0.1)"
addons = ["normalize_obs"]

[normalize_obs]
warmup = 50

[env_kwargs]
Gravity = 9.5
"""
YAML = """# a comment
Method: DQN
env: Pendulum-v1

steps: 2e3
Learning-Rate: 1e-3
hidden: 8, 4
epsilon: linear(1, 0.1)
addons: normalize_obs(warmup=50)
env.Gravity: 95e-1
"""
JSON = """{"method": "dqn", "env": "Pendulum-v1", "steps": 2000.0, "addons": ["normalize_obs"],
"agent": {"learning_rate": 0.001, "hidden": [8, 4], "epsilon": "linear(1, 0.1)"},
"normalize_obs.warmup": 50, "env_kwargs": {"Gravity": 9.5}}"""


def from_file(name, data, **given):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return Plan.resolve(None, None, {"config": name, **given})


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize(("name", "text"), [("a.toml", TOML), ("a.YML", YAML), ("a.json", JSON)])
def test_each_format_gives_the_same_plan(name, text, windows):
    plan = from_file(name, "\ufeff" + text.replace("\n", "\r\n") if windows else text)
    assert plan.agent == canter.DQN(
        learning_rate=1e-3, hidden=(8, 4), epsilon=canter.Linear(1, 0.1)
    )
    assert plan.addons == (canter.NormalizeObs(warmup=50),)
    assert (plan.env, plan.options.steps) == ("Pendulum-v1", 2000)
    assert plan.options.env_kwargs == {"Gravity": 9.5}


def test_the_call_beats_the_file_which_beats_the_preset():
    preset = presets("ppo")["CartPole-v1"]
    plan = from_file("a.yaml", "{method: ppo, env: CartPole-v1, gamma: 0.5, epochs: 2}", epochs=3)
    assert (plan.agent.gamma, plan.agent.epochs, plan.agent.rollout) == (0.5, 3, preset["rollout"])


def test_an_agent_is_taken_as_it_is():
    for method, given_ in ((canter.PPO(), {}), ("ppo", {"preset": False})):
        plan = Plan.resolve(method, "CartPole-v1", given_)
        assert (plan.agent, plan.addons) == (canter.PPO(), ())


@pytest.mark.parametrize(("method", "name"), [(m, name) for m in METHODS for name in presets(m)])
def test_presets_resolve_and_survive_json(method, name):
    ids = {"CoinRun": "CoinRun-v0", "Procgen": "MazeHard-v0", "Atari": "ALE/Pong-v5"}
    env, _, variant = name.partition(" ")
    plan = Plan.resolve(method, ids.get(env, env), {"preset": variant or True})
    assert plan.with_evaluation().options.steps == presets(method)[name]["steps"]
    assert plan.agent != METHODS[method]()
    assert Plan.from_json(json.loads(json.dumps(plan.to_json())), {}, trust=False) == plan


def test_an_environments_arguments_keep_their_types():
    plan = Plan.resolve("ppo", "Grid-v0", {"env_kwargs": {"size": (3, 4), "walls": [[1], (2,)]}})
    again = Plan.from_json(json.loads(json.dumps(plan.to_json())), {"env.noise": 1}, trust=False)
    assert again.options.env_kwargs == {"size": (3, 4), "walls": [[1], (2,)], "noise": 1}


LAYERS = zip("abcdefgh", "bcdefghi", strict=True)
BOMB = "a: &a [1]\n" + "".join(f"{y}: &{y} [" + f"*{x}," * 9 + "]\n" for x, y in LAYERS)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.ini", "", r"\.toml, \.yaml or \.json"),
        ("a.toml", "gamma = ", "Cannot read a.toml"),
        ("a.yaml", "gamma: 1\n\tsteps: 2", "line 2"),
        ("a.yaml", "gamma: 1\ngamma: 0.5", "twice"),
        ("a.json", '{"gamma": 1, "gamma": 0.5}', "twice"),
        ("a.json", '{"gamma": 1, "Gamma": 0.5}', "twice"),
        ("a.json", "[1]", "names and values"),
        ("a.json", "{}".encode("utf-16"), "Save it as UTF-8"),
        ("a.yaml", "gamma: !!python/object/apply:os.getcwd []", "constructor"),
        ("a.yaml", BOMB, "aliases"),
        ("a.yaml", "#" * (2**20 + 1), "larger than 1 MiB"),
        ("a.yaml", "gama: 1", "Did you mean 'gamma'"),
        ("a.yaml", "buffer_size: 5", "PPO has no setting 'buffer_size'. DQN, SAC, .* can"),
        ("a.yaml", "normalize_obs: {clip: 3}", "Add normalize_obs"),
        ("a.yaml", "addons: [normalise_obs]", "Did you mean 'normalize_obs'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_gets_one_line_with_the_cause(name, data, message):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    with pytest.raises(canter.SettingError, match=message) as caught:
        Plan.resolve("ppo", "CartPole-v1", {"config": name})
    assert "\n" not in str(caught.value)


names = st.sampled_from(
    [
        "gamma",
        "hidden",
        "addons",
        "env",
        "env_kwargs",
        "steps",
        "preset",
        "agent",
        "method",
        "wrappers",
    ]
)
values = st.recursive(
    st.one_of(
        st.none(), st.booleans(), st.integers(-2, 2), st.floats(), st.text("ab(1,", max_size=4)
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(names, inner, max_size=2),
    max_leaves=4,
)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.dictionaries(names, values, max_size=3))
def test_any_file_is_understood_or_refused(table):
    try:
        plan = from_file("a.yaml", yaml.safe_dump({"method": "ppo", **table}))
    except canter.SettingError as error:
        assert "\n" not in str(error)
    else:
        assert isinstance(plan.agent, canter.PPO)
