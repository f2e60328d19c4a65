import shutil

import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
import pytest
from gymnasium.spaces import Box, Discrete

import canter
from canter.cli.main import main
from canter.nets.pictures import unfold, warp
from canter.nets.spatial import fold
from canter.ops.latents import Latent
from tests.spy import train
from tests.test_conformance import small

QUICK = {
    "steps": 12_000,
    "warmup": 256,
    "num_envs": 8,
    "updates_per_step": 1 / 16,
    "progress": False,
}


class Slider(canter.Env):
    """A bar that moves left or right. It pays on the right half, and ends at the right edge."""

    observation_space, action_space = Box(0, 255, (8, 16, 1), np.uint8), Discrete(2)

    def frame(self, place):
        bar = jnp.arange(16)[:, None] // 2 == place
        return jnp.broadcast_to(bar * jnp.uint8(255), (8, 16, 1))

    def reset(self, key):
        place = jax.random.randint(key, (), 0, 7)
        return place, self.frame(place)

    def step(self, place, action, key):
        place = jnp.maximum(place + 2 * action - 1, 0)
        return place, canter.Step(self.frame(place), place >= 4, place == 7)


def test_a_next_frame_model_learns_the_game_and_can_be_played():
    game, key = Slider(), jax.random.key(0)
    found = canter.model("next_frame", game, **QUICK)
    assert found.scores["frame_error"] < 0.1 * found.scores["copy_error"]
    assert found.scores["reward_error"] < 0.05
    assert PIL.Image.open(found.picture).height > 8 * 64

    dream = canter.Dream(found, horizon=9)
    step, state = jax.jit(dream.step), (game.frame(2), 0)
    for place, action in [(1, 0), (2, 1), (3, 1), (4, 1), (5, 1), (6, 1), (7, 1)]:
        state, outcome = step(state, action, key)
        assert ((outcome.obs > 127) == (game.frame(place) > 0)).all()
        assert (round(float(outcome.reward)), outcome.terminated) == (place >= 4, place == 7)
    assert step((game.frame(2), 8), 0, key)[1].truncated
    assert dream.render(dream.reset(key)[0]).shape == (256, 512, 3)


@pytest.mark.slow
def test_a_policy_learned_in_a_model_works_in_the_real_game():
    class Racing(Slider):
        def step(self, place, action, key):
            place, step = super().step(place, action, key)
            return place, step._replace(reward=step.terminated - 1.0)

    found = canter.model("next_frame", Racing(), **QUICK)
    run = train(small("ppo"), "canter:Dream", env_kwargs={"run": str(found.path)}, steps=4096)
    assert canter.evaluate(run.policy, Racing(), time_limit=50).mean > -4


def test_a_vae_learns_from_a_recording_and_feeds_a_policy_that_stands_alone(run):
    class Choosing(Slider):
        def step(self, place, action, key):
            return place, canter.Step(self.frame(place), action == place % 2, True)

    canter.record(Choosing(), "log.npz", steps=2000)
    line = "model vae --data log.npz --steps 400 --latent 4 --out runs/vae-01"
    found = run(line)
    assert "no policy" in run("export runs/vae-01 vae.onnx", 2)["error"]
    assert found["frame_error"] < 0.2 * found["one_colour_error"]
    assert canter.model("runs/vae-01").scores["frame_error"] == pytest.approx(found["frame_error"])

    agent = small("ppo", weight_decay=0.01)
    fed = train(agent, Choosing(), steps=4096, num_envs=8, addons=["encoded(run=./runs/vae-01)"])
    borrowed = jax.tree.leaves(canter.load("runs/vae-01").pure.model.vae.embedding)
    shutil.rmtree("runs/vae-01")
    policy = canter.load(canter.resume(fed, env=Choosing(), steps=4608, progress=False).path)
    assert all(map(np.array_equal, borrowed, jax.tree.leaves(policy.pure.stats), strict=True))
    assert policy.parameters < 1000
    assert canter.evaluate(policy, Choosing()).mean > 0.9
    assert canter.export(policy, "policy.onnx")["largest_difference"] < 1e-4


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("model vae CartPole-v1", "one image"),
        ("model next_frames CoinRun-v0", "next_frame"),
        ("model vae CoinRun-v0 --memory gru", "no use for memory"),
        ("train ppo CoinRun-v0 --with encoded", "needs a trained VAE"),
    ],
)
def test_mistakes_are_named(line, complaint, capsys):
    assert main(line.split()) == 2
    assert complaint in capsys.readouterr().err


def test_unfolding_undoes_folding_and_flow_moves_pixels():
    frames = np.random.default_rng(0).random((2, 8, 12, 3), np.float32)
    np.testing.assert_array_equal(unfold(fold(frames, 4, True), 4), frames)
    moved = warp(frames, np.broadcast_to(np.float32([1, -0.5]), (2, 8, 12, 2)))
    between = (frames[:, 1:, 1:] + frames[:, 1:, :-1]) / 2
    np.testing.assert_allclose(moved[:, :-1, 1:], between, atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_a_latents_divergence_is_its_mean_log_ratio(seed):
    one, other = map(Latent.of, np.random.default_rng(seed).normal(0, 0.4, (2, 6)))
    draws = one.sample(jax.random.key(seed), 200_000)
    for prior, named in [(other, other), (Latent(0.0, np.zeros(3)), None)]:
        ratio = (one.log_prob(draws) - prior.log_prob(draws)).mean()
        assert float(one.divergence(named)) == pytest.approx(float(ratio), rel=0.03)
