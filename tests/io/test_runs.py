import errno
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import numpy as np
import pytest
from gymnasium.spaces import Box

import canter
from canter.io import checkpoints, files
from canter.io.folder import Folder
from tests.spy import train, weights
from tests.tasks import Anything, Counter
from tests.test_conformance import small, state_of

STORED = Path(__file__).parent / "stored"


def quick(out="run", agent=None, **settings):
    return train(agent or small("ppo"), "CartPole-v1", out=out, **{"steps": 640, **settings})


def resume(run="run", **changes):
    return canter.resume(run, progress=False, **changes)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_run_folder_holds_settings_versions_metrics_checkpoints_and_policies():
    run = quick(agent=small("dqn"), steps=2000, keep_checkpoints=2)
    settings = json.loads(Path("run/run.json").read_text())
    assert (settings["method"], settings["env"], settings["format"]) == ("dqn", "CartPole-v1", 1)
    assert (settings["agent"]["n_step"], settings["options"]["num_envs"]) == (5, 1)
    assert {"python", "jax", "gymnasium"} < settings["versions"].keys()
    half = next(row for row in run.metrics if row["steps"] == 1000)
    assert half["learning_rate"] == pytest.approx(2.5e-3, rel=0.02)
    assert half["epsilon"] == pytest.approx(0.1, abs=0.01)
    saved = [row for row in run.metrics if row["steps"] % 200 == 0]
    best = max(reversed(saved), key=lambda row: row["return_mean"])["steps"]
    assert Folder(run.path).checkpoints.steps() == sorted({best, 1800, 2000})
    assert Path("run/policy.safetensors").stat().st_size < 10_000


def test_the_best_policy_is_the_best_evaluated_one():
    agent = small("ppo", learning_rate=canter.Piecewise([0.5, 0.6], [5e-3, 1]))
    reports = list(canter.iterate(agent, "CartPole-v1", steps=8192, eval_every=1024, out="run"))
    scored = [report for report in reports if "eval_return" in report.metrics]
    best = max(reversed(scored), key=lambda report: report.metrics["eval_return"])
    assert best is not scored[-1]
    np.testing.assert_array_equal(weights(canter.load("run", best=True)), weights(best.policy))
    np.testing.assert_array_equal(weights(canter.load("run")), weights(scored[-1].policy))


def test_a_run_is_never_overwritten_or_trained_twice_at_once():
    reports = canter.iterate(small("ppo"), "CartPole-v1", out="run", steps=640)
    next(reports)
    with pytest.raises(canter.StorageError, match="being trained now"):
        resume()
    reports.close()
    before = contents("run")
    with pytest.raises(canter.StorageError, match="canter resume run"):
        quick()
    assert contents("run") == before
    assert quick(None).path != quick(None).path
    assert len(list(Path("runs").iterdir())) == 2


def test_changes_on_resume_take_effect_or_are_refused():
    run = quick()
    still = resume(steps=1280, learning_rate=0)
    np.testing.assert_array_equal(weights(still.policy), weights(run.policy))
    assert (still.steps, still.metrics[-1]["learning_rate"]) == (1280, 0)
    assert resume(steps=1344).metrics[-1]["learning_rate"] == 0  # and they are remembered
    before = contents("run")
    for change in ({"hidden": "8"}, {"activation": "relu"}, {"num_envs": 2}, {"seed": 1}):
        with pytest.raises(canter.SettingError, match="cannot change"):
            resume(steps=2000, **change)
    with pytest.raises(canter.SettingError, match="spaces"):
        resume(env="Pendulum-v1")
    with pytest.raises(canter.SettingError, match="already has 1,344 steps"):
        resume(steps=100)
    assert contents("run") == before


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-9] + bytes(b ^ 1 for b in data[-9:])]
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(damage, caplog):
    run = quick()
    last = Path("run/checkpoints/000000000640.safetensors")
    last.write_bytes(damage(last.read_bytes()))
    with pytest.raises(canter.StorageError, match=r"640\.safetensors is cut off, damaged"):
        canter.load(last)
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"steps": 70')
    again = resume()
    assert "Going back" in caplog.text
    np.testing.assert_array_equal(weights(again.policy), weights(run.policy))
    assert [row["steps"] for row in again.metrics] == list(range(64, 641, 64))
    for path in last.parent.glob("*.safetensors"):
        path.write_bytes(b"")
    with pytest.raises(canter.StorageError, match="cut off"):
        resume()


@pytest.mark.parametrize("failing_write", range(9, 13))
def test_a_full_disk_is_one_message_and_the_run_can_go_on(failing_write, monkeypatch):
    whole, writes = quick("whole"), iter(range(10**6))

    def fsync(_):
        if next(writes) >= failing_write:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(canter.StorageError, match="No space left on device"):
            quick()
    assert not list(Path("run").rglob("*.partial"))
    assert canter.load("run")
    np.testing.assert_array_equal(weights(resume().policy), weights(whole.policy))


def test_a_large_replay_is_written_incrementally(monkeypatch):
    monkeypatch.setattr(checkpoints, "BLOCK_BYTES", 2**15)
    agent, env = small("dqn", hidden=(2,), warmup=10**6), Anything(Box(0, 255, (32, 32), np.uint8))
    first = state_of(train(agent, env, steps=1000, out="run", keep_checkpoints=1))
    before = contents("run/checkpoints/blocks")
    second = state_of(resume(env=env, steps=1016, checkpoint_every=1016))
    after = contents("run/checkpoints/blocks")
    assert len(before) > 30
    assert 0 < len(after.keys() - before.keys()) <= 2
    assert len(after) <= len(before) + 2
    name = "state.replay.frames.obs"
    np.testing.assert_array_equal(second[name][:1200], first[name][:1200])
    assert first[name][1199].any()


def test_starting_from_anothers_weights_whole_or_by_part():
    source = quick(addons=["normalize_obs"]).policy.pure
    frozen = small("ppo", learning_rate=0)
    options = {"init_from": "run", "seed": 1, "addons": ["normalize_obs"], "steps": 64}
    whole = quick("whole", frozen, **options).policy.pure
    assert eqx.tree_equal(whole.model, source.model)
    assert whole.stats["NormalizeObs"]["obs"].count == 704
    part = quick("part", frozen, init_parts=["actor"], **options).policy.pure
    assert eqx.tree_equal(part.model.actor, source.model.actor)
    assert not eqx.tree_equal(part.model.critic, source.model.critic)
    for changes, message in [
        ({"hidden": (9,)}, r"actor\S* has shape \(4, 32\), where \(4, 9\) is needed"),
        ({"addons": []}, "NormalizeObs"),
        ({"init_parts": ["acter"]}, "Did you mean 'actor'"),
    ]:
        with pytest.raises(canter.SettingError, match=message):
            quick("other", **options | changes)


def test_target_networks_start_from_the_given_weights():
    quick(agent=small("dqn"))
    state = state_of(quick("next", small("dqn"), init_from="run", seed=1, steps=8))
    layer = "q.heads.0.layers.0.weight"
    np.testing.assert_array_equal(
        state[f"state.learner.target.{layer}"], state[f"state.policy.model.{layer}"]
    )


def test_loading_unpickles_nothing(monkeypatch):
    run = quick()
    np.savez("objects.npz", weights=np.array([{}], object))
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    np.testing.assert_array_equal(weights(canter.load("run")), weights(run.policy))
    with pytest.raises(canter.StorageError, match="not canter's"):
        canter.load("objects.npz")


@pytest.mark.parametrize(
    ("section", "name", "value"),
    [
        (None, "env", "planted:make"),
        (None, "env", {"$code": "planted:make"}),
        (None, "method", "planted:make"),
        (None, "addons", [[{"$code": "planted:make"}, {}]]),
        ("agent", "network", "planted:make"),
        ("agent", "optimizer", {"$code": "planted:make"}),
        ("options", "wrappers", ["planted:make"]),
        ("options", "env_kwargs", {"x": {"$code": "planted:make"}}),
    ],
)
def test_code_that_a_file_names_is_not_imported(section, name, value):
    shutil.copytree(STORED / "1/ppo", "run")
    Path("planted.py").write_text("raise AssertionError('imported')")
    settings = json.loads(Path("run/run.json").read_text())
    (settings[section] if section else settings)[name] = value
    Path("run/run.json").write_text(json.dumps(settings))
    with pytest.raises(canter.SettingError, match="--trust"):
        resume()
    assert "planted" not in sys.modules


def linear(shape, key):
    return eqx.nn.Linear(shape[0], 3, key=key)


def test_your_own_code_needs_confirming_only_from_another_folder(tmp_path, monkeypatch):
    run = train(small("ppo", network=linear), Counter, steps=16, out="run")
    assert resume(steps=32).steps == 32
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    with pytest.raises(canter.SettingError, match="--trust"):
        canter.load(run)
    assert canter.load(run, trust=True)([1]) == canter.load(run, network=linear)([1])


def test_a_newer_format_asks_for_an_upgrade(monkeypatch):
    monkeypatch.setattr(files, "FORMAT", 0)
    with pytest.raises(canter.StorageError, match="Upgrade canter"):
        canter.load(STORED / "1/ppo")


@pytest.mark.parametrize("stored", sorted(STORED.glob("*/*/")), ids=lambda path: path.name)
def test_runs_of_every_stored_format_open_whole(stored):
    """tests/io/store.py wrote these. They must never be written again."""
    shutil.copytree(stored, "run")
    expected = json.loads(Path("run/expected.json").read_text())
    policy = canter.load("run")
    np.testing.assert_allclose(policy.step(expected["obs"])[0], expected["actions"], atol=1e-5)
    np.testing.assert_allclose(policy.value(expected["obs"]), expected["values"], atol=1e-4)
    assert resume(steps=192).steps == 192


def test_one_file_carries_the_statistics_to_a_fresh_process():
    env = Anything(Box(999, 1001, (2,)), Box(-1, 1, (1,)))
    policy = train(small("ppo"), env, steps=64, addons=["normalize_obs"], out="run").policy
    shutil.move("run/policy.safetensors", "alone.safetensors")
    shutil.rmtree("run")
    obs = [[999.5, 1000.5], [1000.5, 999.5]]
    code = f"import canter; print(canter.load('alone.safetensors')({obs}).tolist())"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert json.loads(printed) == policy(obs).tolist()
    assert policy(obs[0]) != policy(obs[1])  # unnormalised, both would saturate alike
