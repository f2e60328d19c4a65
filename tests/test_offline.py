"""Training from logs. As in test_conformance.py, a test runs by default for a few methods."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from gymnasium.spaces import Box

import canter
from canter.catalogue import METHODS
from tests import tabular
from tests.spy import train, weights
from tests.test_conformance import over, state_of

OFFLINE = [name for name, kind in METHODS.items() if kind.offline]
SMALL = {"hidden": (32,), "batch_size": 64, "learning_rate": "linear(1e-2, 0)", "steps": 1500}
SIDES = np.float32([[-1, 0], [1, 0]])


def detour(continuous=False, episodes=2000, shown=True):
    """Acting with the sign of the first observation costs at once, and pays a step later.

    The log does so two times in five. Unless it is `shown`, it must wait a step, with no sign.
    """
    random = np.random.default_rng(0)
    sign, right = random.choice([-1, 1], episodes), random.random(episodes) < 0.4
    action = np.stack([sign * (2 * right - 1), random.choice([-1, 1], episodes)], axis=1)
    obs = np.stack([np.stack([sign, 0 * sign], 1), np.stack([2 * right - 1, sign**2], 1)], axis=1)
    reward = np.stack([-0.2 * right, 1.0 * right], axis=1)
    if not shown:
        obs[:, 1, 0], action, reward = 0, action[:, ::-1], reward * [0, 1]
    action = (
        0.5 * action + 0.15 * random.standard_normal(action.shape) if continuous else action > 0
    )
    columns = {"obs": obs.reshape(-1, 2), "action": action.ravel(), "reward": reward.ravel()}
    return columns | {"terminated": np.arange(2 * episodes) % 2}


def cases(usual):
    pairs = [(name, kind) for name in OFFLINE[1:] for kind in ("discrete", "continuous")]
    pairs = [pair for pair in pairs if pair not in (("bcq", "continuous"), ("td3bc", "discrete"))]
    marked = [pytest.param(*p, marks=[pytest.mark.slow] * (not usual(*p))) for p in pairs]
    return pytest.mark.parametrize(("name", "kind"), marked)


def sides(actions):
    return (np.ravel(actions) > 0).tolist()


@cases(lambda name, kind: kind == "discrete" or name in ("cql", "td3bc"))
def test_each_method_finds_what_the_log_seldom_did(name, kind):
    policy = train(name, data=detour(kind == "continuous"), gamma=0.9, **SMALL).policy
    assert sides(policy(SIDES)) == [False, True]
    assert policy.value([1, 1]) == pytest.approx(1, abs=0.15)  # in the log's own units


def test_cloning_repeats_the_usual_action_and_says_how_often():
    run = train("bc", data=(log := canter.read_log(detour())), **SMALL)
    assert sides(run.policy(SIDES)) == [True, False] and run.runner == "offline"
    held_out = log.dataset(log.spec()).split(0.1)[1].read(0, len(log))
    right = run.policy(held_out.obs["obs"]) == held_out.action.discrete[:, 0]
    assert run.metrics[-1]["validation_accuracy"] == pytest.approx(right.mean())


@cases(lambda name, kind: (name, kind) == ("iql", "continuous"))
def test_with_memory(name, kind):
    log = detour(kind == "continuous", shown=False)
    policy = train(name, data=log, memory="gru", memory_size=8, sequence=4, **SMALL).policy
    _, memory = policy.step(SIDES)
    assert sides(policy.step([[0, 1], [0, 1]], memory)[0]) == [False, True]


@pytest.mark.parametrize(
    ("name", "control"),
    [("bcq", {"threshold": 0}), ("cql", {"conservative_weight": 0})],
)
def test_an_action_that_the_log_never_took_is_not_trusted(name, control):
    """Every logged action costs, so the untried one looks best to plain Q-learning."""
    action = 2 * (np.arange(400) % 2)
    log = {
        "obs": np.ones((400, 1)),
        "action": action,
        "reward": -1 - action,
        "done": 1 + 0 * action,
    }
    assert train(name, data=log, **SMALL).policy([1]) == 0
    assert train(name, data=log, **SMALL, **control).policy([1]) == 1


def test_bcq_constrains_its_targets_by_the_next_state():
    """The first state takes only action 0. The second takes 1, and seldom the richer 0."""
    rare = np.arange(1000) % 10 == 0
    action = np.stack([0 * rare, ~rare], 1).ravel()
    log = {"obs": np.arange(2000) % 2, "action": action, "done": np.arange(2000) % 2}
    log["reward"] = log["obs"] * (5 - 4 * action)
    policy = train("bcq", data=log, n_step=1, gamma=1, **SMALL).policy
    assert policy([0, 1]).tolist() == [0, 1]
    np.testing.assert_allclose(policy.value([0, 1]), 1, atol=0.1)


@over(["bc", "marwil", "iql"], "marwil")
def test_mixed_actions_masks_and_dict_observations(name):
    x = np.random.default_rng(0).uniform(-1, 1, 2000)
    mask = np.stack([x < 2, x > -2, x > 0], 1)
    log = {"obs": {"x": x, "action_mask": mask}, "action": {"gear": 1 + (x > 0), "turn": 10 + x}}
    run = train(name, data=log | {"reward": 0 * x, "done": x < 2}, **SMALL)
    action = run.policy(
        {"x": [[-0.5], [0.5], [0.5]], "action_mask": [[1, 1, 0], [1, 1, 1], [1, 0, 0]]}
    )
    assert action["gear"].tolist() == [1, 2, 0]
    np.testing.assert_allclose(action["turn"][:2, 0], [9.5, 10.5], atol=0.05)
    assert (
        run.metrics[-1]["validation_accuracy"] > 0.97 > 0.01 > run.metrics[-1]["validation_error"]
    )
    assert canter.export(run.policy, "policy.onnx")["largest_difference"] < 1e-4


def test_held_out_episodes_are_never_learned_from():
    """Each episode has its own state and a random action, which can only be learned by heart."""
    episode = np.arange(1200) // 4
    action = np.random.default_rng(0).integers(2, size=300)[episode]
    log = {
        "episode": episode,
        "obs": episode,
        "action": action,
        "reward": action,
        "done": 0 * action,
    }
    run = train("bc", data=log, validation=0.5, **SMALL)
    assert run.metrics[-1]["cloning_loss"] < 0.05
    assert run.metrics[-1]["validation_accuracy"] == pytest.approx(0.5, abs=0.12)


@over(OFFLINE, "iql")
def test_a_resumed_run_on_a_paged_log_equals_the_unbroken_one(name):
    np.savez("log.npz", **detour(name == "td3bc"))
    settings = SMALL | {"data": "log.npz", "steps": 200, "data_memory": 1e-4, "n_step": 2}
    settings |= {"n_step": 1} if name == "bc" else {}
    whole = train(name, **settings)
    for report in canter.iterate(name, out="cut", log_every=33, **settings):
        if report.steps > 90:
            break
    resumed = canter.resume("cut", progress=False)
    for (key, x), y in zip(state_of(whole).items(), state_of(resumed).values(), strict=True):
        assert x.tobytes() == y.tobytes(), key
    np.testing.assert_array_equal(weights(canter.load("cut")), weights(whole.policy))


def match_log(continuous=False):
    """Of ProbeMatch, which pays for matching a sign. With continuous actions, it lacks the pay."""
    action = np.linspace(-0.9, 0.9, 200) if continuous else np.arange(200) // 2 % 2
    obs = SIDES[np.arange(200) % 2]
    reward = (not continuous) * obs[:, 0] * (2 * action - 1)
    np.savez("log.npz", obs=obs, action=action, reward=reward, done=[1] * 200)
    return "log.npz"


@pytest.mark.parametrize("backend", ["native", pytest.param("gymnasium", marks=pytest.mark.slow)])
def test_an_offline_run_goes_on_online(backend, run):
    small = "--hidden 16 --batch-size 32 --learning-rate 1e-2 --buffer-size 2000"
    first = run(f"train iql --data {match_log(True)} --steps 300 --out a {small}")
    assert (first["runner"], first["data"]["steps"]) == ("offline", 200)
    task = f"--env ProbeMatch-v0 --set env.continuous=true --backend {backend}"
    offline = run(f"eval a {task}")["mean"]
    assert "larger total" in run(f"resume a {task}", 2)["error"]
    assert run(f"resume a {task} --steps 1000")["runner"] != "offline"
    assert run("eval a")["mean"] > max(0.8, offline + 0.2)
    state = state_of(canter.resume("a", steps=1010, progress=False))
    assert state["state.replay.steps_written"] == 200 + 710
    assert [x for name, x in state.items() if name.endswith("count") and "learner" in name] == [
        1010
    ]


@pytest.mark.parametrize("backend", [pytest.param("native", marks=pytest.mark.slow), "gymnasium"])
def test_an_online_run_starts_with_a_log_in_its_replay(backend):
    settings = {"steps": 8, "rollout": 2, "num_envs": 2, "updates_per_step": 50, "hidden": (16,)}
    settings |= {"backend": backend, "prioritized": True, "buffer_size": 500, "n_step": 2}
    run = train("dqn", "ProbeMatch-v0", data=match_log(), learning_rate=1e-2, **settings)
    assert run.policy([1, 0]) == 1 and run.policy.value([1, 0]) == pytest.approx(1, abs=0.1)
    rewards = state_of(run)["state.replay.steps.reward"][:100]
    assert sorted(rewards.ravel()) == [-1] * 100 + [1] * 100


def test_the_commands_from_a_table_to_an_estimate(run, capfd):
    table = tabular.play(0.5, 1500, 3, 0)
    pyarrow.csv.write_csv(pa.table(table).rename_columns({"reward": "profit"}), "log.csv")
    small = "--hidden 16 --batch-size 64 --steps 400 --ope-every 400 --validation 0.5"
    last = run(f"train cql --data log.csv --column reward=profit --out a {small}")
    assert last["data"]["episodes"] == 1500 and last["ope_effective_sample_size"] > 50
    rows = map(json.loads, Path("a/metrics.jsonl").read_text().splitlines())
    assert [row["steps"] for row in rows if "ope_dr" in row] == [400]
    truth = tabular.exact(canter.load("a")(np.arange(5)), 3)
    found = run("ope a --data log.csv --held-out")
    assert found["estimates"]["dr"]["value"] == pytest.approx(last["ope_dr"])
    assert found["episodes"] == pytest.approx(750, abs=2) and not found["warnings"]
    for name in ("is", "pdis", "wis", "wpdis", "dm", "dr"):
        assert found["estimates"][name]["value"] == pytest.approx(truth, abs=0.15)
    assert "names no environment" in run("eval a", 2)["error"]
    assert run("report a --figures none")["runs"] == 1


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("iql CartPole-v1", "Give one with --data"),
        ("ppo --data log.npz", "not from a log"),
        ("ppo ProbeMatch-v0 --data log.npz", "not from a log"),
        ("rainbow --data log.npz", "prioritized=no"),
        ("td3bc --data log.npz", "needs continuous actions"),
        ("bc ProbeMatch-v0 --data log.npz --online", "only imitates"),
        ("bc CartPole-v1 --data log.npz", "the task needs (4,)"),
        ("iql --data log.npz --with best_progress", "cannot be used offline"),
        ("iql --data log.npz --eval-every 10", "needs an environment"),
        ("iql --data log.npz --column rewad=x", "Did you mean 'reward'?"),
        ("iql --data gone.csv", "no file gone.csv"),
    ],
)
def test_mistakes_are_refused_before_a_folder_is_made(line, said, run):
    match_log()
    assert said in run(f"train {line}", 2)["error"] and not Path("runs").exists()


def test_an_environment_gives_the_spaces_and_scores():
    run = train("bc", "ProbeMatch-v0", data=match_log(), steps=4, eval_every=2, hidden=())
    assert run.runner == "offline" and run.policy.observation_space == Box(-1, 1, (2,))
    assert sum("eval_return" in row for row in run.metrics) == 2
