import json
import sys
from pathlib import Path

import equinox as eqx
import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import canter
from canter.envs.classic import Pendulum
from tests.spy import fused_then_host, train, weights

SMALL = {"rollout": 8, "epochs": 1, "minibatches": 1, "hidden": (8,), "num_envs": 2}


def board(folder):
    return EventAccumulator(str(Path(folder, "tensorboard"))).Reload()


def scalars(folder, tag):
    return [(event.step, event.value) for event in board(folder).Scalars(tag)]


def test_tensorboard_has_each_row_once_with_settings_and_the_users_values():
    settings = {"steps": 64, "log_every": 16, "gamma": 0.5, "out": "run", **SMALL}
    for report in canter.iterate("ppo", "CartPole-v1", tensorboard=True, **settings):
        report.log({"my/score": report.steps / 2}, other=np.float32(1))
    run = canter.resume("run", steps=96, progress=False)
    assert [row.get("my/score") for row in run.metrics] == [8, 16, 24, 32, None, None]
    assert scalars("run", "my/score") == [(16, 8), (32, 16), (48, 24), (64, 32)]
    expected = [(row["steps"], row["entropy"]) for row in run.metrics]
    np.testing.assert_allclose(scalars("run", "entropy"), expected, 1e-6)
    text = board("run").Tensors("settings/text_summary")[-1].tensor_proto.string_val[0]
    assert json.loads(text)["gamma"] == 0.5 and all(x[:4] == b"    " for x in text.splitlines())
    assert json.loads(text)["parameters"] == run.policy.parameters == 2 * 40 + 18 + 9
    assert b"gamma" in board("run").PluginTagToContent("hparams")["_hparams_/session_start_info"]
    with pytest.raises(canter.SettingError, match="already"):
        report.log(entropy=1)


def test_wandb_gets_each_seed_offline():
    from wandb.proto.wandb_internal_pb2 import Record

    runs = train("ppo", "CartPole-v1", steps=32, seeds=2, wandb="poles", out="run", **SMALL)
    for run in runs:
        (file,) = run.path.glob("wandb/offline-run-*/*.wandb")
        data, records = file.read_bytes()[7:], []
        assert len(data) < 32_000  # one block of LevelDB's log format, so no record is split
        while data:
            end = 7 + int.from_bytes(data[4:6], "little")
            records.append(Record.FromString(data[7:end]))
            data = data[end:]
        (about,) = [record.run for record in records if record.HasField("run")]
        config = {item.key: item.value_json for item in about.config.update}
        assert (about.project, about.run_group, config["seed"]) == ("poles", "run", str(run.seed))
        items = [item for record in records for item in record.history.item]
        logged = [float(x.value_json) for x in items if "entropy" in (x.key, *x.nested_key)]
        assert logged == [row["entropy"] for row in run.metrics]


def test_dashboards_serve_your_own_loop():
    with canter.Dashboards("mine", {"hidden": (8, 8)}, tensorboard=True) as boards:
        boards.log({})
        boards.log({"steps": 3, "loss": 0.5})
    assert scalars("mine", "loss") == [(3, 0.5)]


@pytest.mark.parametrize(("flag", "module"), [("tensorboard", "tensorboardX"), ("wandb", "wandb")])
def test_a_missing_extra_is_one_line_and_makes_no_run(run, monkeypatch, flag, module):
    monkeypatch.setitem(sys.modules, module, None)
    assert run(f"train ppo CartPole-v1 --{flag}", 2)["error"].endswith(f"'.[{flag}]'")
    assert not list(Path().iterdir())


def test_norms_are_those_of_each_layer():
    """With plain descent at a rate of 1, the one update is the gradient."""
    agent = canter.SAC(
        hidden=(8,), optimizer="sgd", learning_rate=1, warmup=4, batch_size=4, buffer_size=16
    )
    env = gymnasium.make("Pendulum-v1")
    trainer = canter.Trainer(agent, env.observation_space, env.action_space, log_norms=True)
    before, metrics, (obs, _) = trainer.policy.pure.model, {}, env.reset(seed=0)
    while not metrics:
        obs, reward, *_ = env.step(trainer.act(obs))
        trainer.observe(reward, obs, False, False)
        metrics = trainer.learn()
    for part in ("actor", "critic"):
        layers = (getattr(m, part).heads[0].layers[1] for m in (before, trainer.policy.pure.model))
        old, new = (np.append(layer.weight, layer.bias) for layer in layers)
        name = f"{part}.heads.0.layers.1"
        assert metrics[f"weight_norm/{name}"] == pytest.approx(np.linalg.norm(new), 1e-4)
        assert metrics[f"gradient_norm/{name}"] == pytest.approx(np.linalg.norm(new - old), 1e-3)


class Rooted(eqx.Module):
    weight: jnp.ndarray

    def __init__(self, shape, key):
        self.weight = jnp.zeros(shape)

    def __call__(self, x):
        harmless = jnp.where(x > 99, jnp.log(x - 99), 0)
        return x + harmless + jnp.sqrt(self.weight**2)  # the slope at 0 is NaN


class Leaky(Pendulum):
    def step(self, state, action, key):
        state, step = super().step(state, action, key)
        return state, step._replace(reward=jnp.log(step.reward))  # of a negative number


def line_of(text):
    lines = Path(__file__).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if line.endswith(text))


@fused_then_host
def test_the_first_nan_is_traced_to_its_line(backend):
    place = rf"test_dashboards.py:{line_of('at 0 is NaN')}\b.* in taking a gradient"
    with pytest.raises(canter.CanterError, match=place):
        train("ppo", "CartPole-v1", network=Rooted, debug_nans=True, backend=backend, **SMALL)


@pytest.mark.slow
def test_a_nan_in_a_jax_environment_is_traced_too_and_a_sound_run_is_unchanged():
    with pytest.raises(canter.CanterError, match=rf"from log, .*:{line_of('negative number')}\b"):
        train("ppo", Leaky, debug_nans=True, **SMALL)
    on, off = (train("ppo", "CartPole-v1", steps=32, debug_nans=x, **SMALL) for x in (True, False))
    np.testing.assert_allclose(weights(on.policy), weights(off.policy), atol=1e-6)
