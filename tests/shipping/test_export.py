import json
import subprocess
import sys
from pathlib import Path
from typing import get_args

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space
from jax import lax
from scipy.stats import ks_2samp

import canter
from canter.catalogue import ADDONS, METHODS
from canter.core.policy import policy_shapes
from canter.core.spaces import pick
from canter.core.trees import filled, named
from canter.nets.layers import Activation
from canter.nets.towers import Architecture
from canter.shipping import rules
from canter.shipping.graph import Graph
from canter.shipping.lowering import Lowering
from tests.conftest import ROOT
from tests.spy import train
from tests.test_conformance import remembers

NUMBERS, CAMERA = Box(-3, 3, (4,)), Box(0, 255, (37, 40, 3), np.uint8)
MASKED = Dict(x=NUMBERS, action_mask=MultiBinary(5))


def policy_of(agent, observations, actions, addons=(), **facts):
    """With random weights and statistics, as far from their first values as trained ones are."""
    spec, random = agent.spec(observations, actions, **facts), np.random.default_rng(0)
    shapes = policy_shapes(agent, tuple(addons), spec)

    def draw(name, leaf):
        if "variance" in name or "moments" in name:
            return random.uniform(0.5, 2, leaf.shape).astype(leaf.dtype)
        scale = leaf.shape[0] ** -0.5 if name.endswith("weight") else 0.3
        return (scale * random.standard_normal(leaf.shape)).astype(leaf.dtype)

    return canter.Policy(filled(shapes, {n: draw(n, x) for n, x in named(shapes).items()}), spec)


class Exported:
    def __init__(self, policy, **options):
        self.about = canter.export(policy, "policy.onnx", **options)
        onnx.checker.check_model("policy.onnx", full_check=True)
        self.session = onnxruntime.InferenceSession("policy.onnx")

    def __call__(self, obs, **others):
        ports = [port for port in self.about["inputs"] if port["role"] == "observation"]
        inputs = {port["name"]: pick(obs, port["path"]) for port in ports} | others
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(None, inputs), strict=True))


def sample(space, rows):
    batch = batch_space(space, rows)
    batch.seed(rows)
    return batch.sample()


def assert_acts_alike(policy, batches=(1, 7), tolerance=1e-5):
    exported = Exported(policy)
    for rows in batches:
        obs = sample(policy.observation_space, rows)
        found, expected = exported(obs)["action"], policy(obs)
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def fitting_actions(method, masked=False):
    try:
        method().check(canter.Spec(NUMBERS, Discrete(2)))
    except canter.SettingError:
        return None if masked else Box(np.float32([-1, 10]), np.float32([1, 30]))
    return Discrete(5, start=-2)


def one_for_each_model(methods):
    """Methods whose policies are of one kind export alike, so the rest of them run on request."""
    usual = ("ppo", "dqn", "sac", "reinforce", "acer", "rainbow", "pqn", "td3", "linucb")
    slow = [m for name, m in METHODS.items() if name not in usual]
    return [pytest.param(m, marks=[pytest.mark.slow] * (m in slow)) for m in methods]


@pytest.mark.parametrize("memory", ["gru", "lstm"])
@pytest.mark.parametrize("method", one_for_each_model(m for m in METHODS.values() if remembers(m)))
def test_fifty_steps_with_memory_and_a_reset(method, memory):
    agent = method(memory=memory, memory_size=8, hidden=(16,))
    policy = policy_of(agent, NUMBERS, fitting_actions(method), [canter.NormalizeObs(clip=2)])
    exported, blank = Exported(policy), np.zeros((7, policy.memory_size), np.float32)
    for step, obs in enumerate(sample(NUMBERS, 350).reshape(50, 7, 4)):
        if step % 25 == 0:
            ours = theirs = blank
        action, ours = policy.step(obs, ours)
        outputs = exported(obs, memory=theirs)
        theirs = outputs["next_memory"]
        np.testing.assert_allclose(outputs["action"], action, rtol=1e-5, atol=1e-5)
        np.testing.assert_allclose(theirs, ours, atol=1e-5)


@pytest.mark.parametrize("squash", ["clip", "tanh", "softsign"])
def test_inputs_that_saturate_give_actions_inside_the_bounds(squash):
    actions = Box(np.array([0.1, -np.inf]), np.array([0.3, 5]), dtype=np.float64)
    wide = Box(-1e4, 1e4, (3,), np.float64)
    policy = policy_of(canter.PPO(squash=squash, activation="relu", hidden=(8,)), wide, actions)
    obs = sample(wide, 64)
    found = Exported(policy)(obs)["action"]
    assert all(map(actions.contains, found))
    np.testing.assert_allclose(found, policy(obs), rtol=1e-4, atol=1e-5)


def test_nested_spaces_keep_their_names_offsets_and_types():
    far = Discrete(3, start=2**40)
    observations = Dict(
        memory=Box(-1, 1, ()), deep=Tuple([far, MultiDiscrete([2, 4])]), secret=NUMBERS
    )
    whole = Box(-5, 5, (2,), np.int16)
    actions = Dict(gear=MultiDiscrete([2, 3], start=[1, -1]), on=MultiBinary(2), turn=whole)
    policy = policy_of(canter.PPO(critic_keys=("secret",)), observations, actions)
    exported, obs = Exported(policy), sample(observations, 7)
    names = [port.name for port in exported.session.get_inputs()]
    assert sorted(names) == ["deep.0", "deep.1", "obs.memory"]
    outputs = exported(obs)
    for key, expected in policy(obs).items():
        assert outputs[f"action.{key}"].dtype == expected.dtype
        np.testing.assert_array_equal(outputs[f"action.{key}"], expected)
    assert "action_prob" not in outputs and outputs["probabilities"].shape == (7, 9)
    stored = json.loads(exported.session.get_modelmeta().custom_metadata_map["canter"])
    assert [port["name"] for port in stored["inputs"]] == names


@pytest.mark.parametrize("actions", [Discrete(5, start=-2), MultiDiscrete([2, 3])])
@pytest.mark.parametrize(
    "method", one_for_each_model(m for m in METHODS.values() if fitting_actions(m, True))
)
def test_noise_samples_as_the_policy_does_and_never_an_illegal_action(method, actions):
    policy, rows = policy_of(method(), MASKED, actions), 20_000
    mask = np.int8([0, 1, 1, 0, 1])
    obs = {"x": np.ones((rows, 4), np.float32), "action_mask": np.tile(mask, (rows, 1))}
    exported = Exported(policy, stochastic=True)
    noise = np.random.default_rng(0).standard_normal((rows, np.prod(actions.shape, dtype=int)))
    noise[:2] = np.array([[-1e9], [1e9]])
    outputs = exported(obs, noise=noise.astype(np.float32))

    def shares(chosen):
        first = np.array([0, 2]) if actions.shape else 2
        return np.bincount((chosen + first).ravel(), minlength=5) / rows

    assert not shares(outputs["action"])[mask == 0].any()
    np.testing.assert_allclose(shares(outputs["action"]), outputs["probabilities"][0], atol=0.015)
    np.testing.assert_allclose(shares(policy(obs, False)), outputs["probabilities"][0], atol=0.015)
    alike = (outputs["action"] == outputs["action"][-1]).reshape(rows, -1).all(1).mean()
    assert outputs["action_prob"][-1] == pytest.approx(alike, abs=0.015)


def test_continuous_noise_samples_as_the_policy_does():
    policy = policy_of(canter.SAC(hidden=(8,)), NUMBERS, Box(2, 4, (2,)))
    obs, exported = np.ones((20_000, 4), np.float32), Exported(policy, stochastic=True)
    noise = np.random.default_rng(0).standard_normal((len(obs), 2), np.float32)
    ours, theirs = policy(obs, False), exported(obs, noise=noise)["action"]
    assert (ks_2samp(ours, theirs).pvalue > 0.001).all()
    np.testing.assert_allclose(exported(obs, noise=0 * noise)["action"], policy(obs), atol=1e-5)


@pytest.mark.parametrize("encoder", get_args(Architecture))
def test_every_encoder(encoder):
    agent = canter.PPO(encoder=encoder, hidden=(), batch_norm="pooled" in encoder)
    assert_acts_alike(policy_of(agent, CAMERA, Box(-np.inf, np.inf, (3,))), [2], 1e-4)


def test_every_addon_on_stacked_frames():
    frames = Box(0, 255, (2, 3, 12, 12), np.uint8)
    addons = [cls(draws=3) if cls is canter.NetRand else cls() for cls in ADDONS.values()]
    addons = [x for x in addons if not (x.needs_goals or isinstance(x, canter.Encoded))]
    agent = canter.PPO(dropout=0.1, hidden=(8,))
    policy = policy_of(agent, frames, Box(-9, 9, (2,)), addons, stack=2, overlay=(2, 4))
    assert_acts_alike(policy, [3], 1e-4)


def test_half_precision_exports_in_full():
    policy = policy_of(canter.PPO(precision="bfloat16"), CAMERA, Box(-1, 1, (2,)))
    assert_acts_alike(policy, [3], 0.05)


class Attentive(eqx.Module):
    layers: list

    def __init__(self, shape, key):
        keys = jax.random.split(key, 5)
        self.layers = [
            eqx.nn.Conv2d(3, 4, 3, stride=2, padding=1, key=keys[0]),
            eqx.nn.GroupNorm(2, 4),
            eqx.nn.MaxPool2d(2, 2),
            eqx.nn.ConvTranspose2d(4, 4, 2, 2, groups=2, key=keys[1]),
            eqx.nn.AvgPool2d(3, 3),
            eqx.nn.MultiheadAttention(2, 4, key=keys[2]),
            eqx.nn.GRUCell(4, 4, key=keys[3]),
            eqx.nn.Embedding(4, 4, key=keys[4]),
        ]

    def __call__(self, image):
        *convolutions, attention, cell, embedding = self.layers
        x = image.transpose(2, 0, 1)
        for layer in convolutions:
            x = layer(x)
        tokens = x.reshape(4, -1).T
        tokens = attention(tokens, tokens, tokens)
        last, _ = lax.scan(lambda h, token: (cell(token, h), h), jnp.zeros(4), tokens)
        return last + embedding(jnp.argmax(image[0, :4, 0]))


def test_a_users_network():
    policy = policy_of(canter.PPO(network=Attentive), Box(0, 255, (12, 12, 3), np.uint8), NUMBERS)
    assert_acts_alike(policy, [3], 1e-4)


def index(x):
    return jnp.argmax(x[0])


TABLE = np.arange(24, dtype=np.float32).reshape(6, 4)
OPERATIONS = {
    "activations": lambda x: [getattr(jax.nn, name)(x) for name in get_args(Activation)],
    "smooth": lambda x: [jax.nn.softmax(x), jax.nn.gelu(x, False), jax.nn.standardize(x), x**-2],
    "unary": lambda x: [
        f(x) for f in (jnp.sin, jnp.sinh, jnp.arctan, jnp.cbrt, jnp.exp2, jnp.ceil)
    ],
    "binary": lambda x: [x % 0.7, x // 0.3, jnp.arctan2(x, x[::-1]), abs(x) ** x, jnp.log2(x * x)],
    "rounding": lambda x: [jnp.round(x), lax.round(x), (40 * x).astype(jnp.int8) // 3],
    "logic": lambda x: [(x > 0) ^ (x != x[0]), jnp.isfinite(x), (x > 1).any(0), index(x) & 1],
    "moves": lambda x: [
        jnp.roll(x, 1),
        jnp.tile(x, (2, 1)),
        jnp.pad(x, 1, "reflect"),
        x[::2, ::-1],
    ],
    "stacks": lambda x: [jnp.stack([x, -x], 1), *jnp.unstack(x), jnp.repeat(x, 2, 0), jnp.tril(x)],
    "writes": lambda x: [x.at[1].set(0), x.at[:, 1:3].add(x[:, :2]), x.at[0, index(x)].add(1)],
    "lookups": lambda x: [
        x[:, index(x)],
        jnp.take(TABLE, index(x) + np.array([0, 4]), axis=0, fill_value=-1),
        jnp.take_along_axis(x, x.argmin(1)[:, None], 1),
        lax.dynamic_slice(x, (1, index(x)), (2, 2)),
    ],
    "order": lambda x: [jnp.sort(x), jnp.argsort(x, 0), *lax.top_k(x, 2), x.cumsum(1), x.prod(0)],
    "products": lambda x: [x @ x.T, TABLE @ x.T, jnp.einsum("ij,ik->kij", x, x), x[0] @ x[1]],
    "control": lambda x: [
        lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
        lax.switch(index(x), [jnp.sin, jnp.cos, jnp.negative], x),
        lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, jnp.tanh(c[1])), (0, x))[1],
        lax.scan(lambda c, row: (c + row, c), x[0], x, reverse=True)[1],
        jax.checkpoint(jnp.sin)(x),
    ],
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_ordinary_operations(name):
    graph, function = Graph(), OPERATIONS[name]
    for place, y in enumerate(Lowering(graph).apply(function, graph.input("x", (3, 4), "float32"))):
        graph.output(f"y{place}", y)
    x = np.random.default_rng(0).uniform(-2, 2, (9, 3, 4)).astype(np.float32)
    found = onnxruntime.InferenceSession(graph.model({})).run(None, {"x": x})
    for ours, theirs in zip(jax.jit(jax.vmap(function))(x), found, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(theirs, ours, rtol=1e-4, atol=1e-5)


def test_an_operation_with_no_rule_is_named_and_nothing_is_written():
    def network(shape, key):
        return eqx.nn.Lambda(lambda x: abs(jnp.fft.fft(x)))

    with pytest.raises(canter.SettingError, match="operation fft cannot") as error:
        canter.export(policy_of(canter.PPO(network=network), NUMBERS, NUMBERS), "policy.onnx")
    assert "test_export.py" in str(error.value) and not list(Path().iterdir())


def test_a_graph_that_acts_otherwise_does_not_replace_the_file(monkeypatch):
    Path("policy.onnx").write_text("before")
    monkeypatch.setitem(rules.RULES, "tanh", rules.RULES["sin"])
    with pytest.raises(canter.CanterError, match="differs from the policy"):
        canter.export(policy_of(canter.PPO(), NUMBERS, Discrete(3)), "policy.onnx")
    assert Path("policy.onnx").read_text() == "before"


def test_the_example_serves_a_run_without_canter_or_jax(run):
    policy = train("ppo", "CartPoleNoVelocity-v1", steps=1, out="run").policy
    assert run("export run out/pole.onnx")["env"] == "CartPoleNoVelocity-v1"
    assert ".onnx" in run("export run run/policy.safetensors", 2)["error"]
    script = "import runpy, sys; sys.modules.update(canter=None, jax=None, gymnasium=None);"
    script += "sys.argv = sys.argv[1:]; runpy.run_path(sys.argv[0], run_name='__main__')"
    command = [sys.executable, "-c", script, ROOT / "examples/serve_onnx.py", "out/pole.onnx"]
    lines = subprocess.check_output(command, input=b"[1, 0.2]\n[1, 0.2]\n\n[1, 0.2]\n").splitlines()
    first, second, again = map(json.loads, lines)
    assert first == again != second and first["action"] == policy.step([1, 0.2])[0]


def test_a_file_holds_no_argument_of_the_users_environment(run):
    train("ppo", "tests.tasks:Walk", steps=1, rollout=8, env_kwargs={"label": "k3y"}, out="run")
    assert run("export run a.onnx")["env"] is None
    assert b"k3y" not in Path("a.onnx").read_bytes()


def test_a_missing_extra_is_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(canter.SettingError, match=r"pip install '.\[export\]'$"):
        canter.export(policy_of(canter.PPO(), NUMBERS, NUMBERS), "policy.onnx")


def test_onnxruntime_is_first_imported_with_its_reports_off(monkeypatch):
    Path("onnxruntime.py").write_text(
        "import os; raise SystemExit(os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "onnxruntime")
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "0")
    with pytest.raises(SystemExit, match="1"):
        canter.export(policy_of(canter.PPO(), NUMBERS, NUMBERS), "policy.onnx")
