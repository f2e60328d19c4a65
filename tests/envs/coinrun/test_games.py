"""What the games show, and how they behave as environments."""

import itertools

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import canter
from canter.envs.coinrun import atlas, world
from canter.envs.coinrun.games import CoinRun, CoinRunMaze, CoinRunPlatforms, State
from canter.envs.coinrun.physics import Body
from tests.envs.coinrun.test_physics import RIGHT, level_of


def state_of(*rows, x=1, y=1, theme=(0, 1, 0), time=0):
    theme = world.Theme(*map(jnp.int32, theme))
    return State(jnp.uint32(0), theme, level_of(*rows), Body.at(x, y), jnp.int32(time))


def painted_by_pillow(state):
    """The same frame, one sprite at a time."""
    art, (skin, ground, back), body = atlas.atlas(1), map(int, state.theme), state.body
    left, foot = round(5 * float(body.x)) - 30, round(5 * float(body.y)) + 35

    def picture(packed):
        pixels = np.ascontiguousarray(packed).tobytes()
        return Image.frombytes("RGBa", packed.shape[::-1], pixels).convert("RGBA")

    top, start = 128 - round(2 * float(body.y)), round(2 * float(body.x))
    frame = picture(atlas.backgrounds()[back, top : top + 64, start : start + 64])

    def paste(sprite, x, y):
        layer = Image.new("RGBA", (64, 64))
        layer.paste(picture(sprite), (round(5 * x) - left, foot - 5 * y - len(sprite)))
        frame.alpha_composite(layer)

    grid = np.pad(state.level.grid, 8, constant_values=world.INTERIOR)
    for y, x in np.argwhere(grid):
        paste(art.tiles[ground, int(state.time) % 10, grid[y, x]], x - 8, y - 8)
    for x, y, vx, look in zip(*map(np.array, state.level.monsters), strict=True):
        paste(art.monsters[look, int(state.time) // 4 % 2, int(vx < 0)], x - 2, y)
    frame.alpha_composite(picture(art.agents[skin, 0, 0]), (30, 25))
    return np.array(frame.convert("RGB"))


def test_frames_match_a_plain_painter():
    observe, random = jax.jit(CoinRun(paint_velocity=False).observe), np.random.default_rng(0)
    rows = ["  o  H", "  c  H   W  S", "#####H#######~~#"]
    for x, y in [(1, 1), (62, 62), *random.uniform(1, [15, 8], (6, 2))]:
        theme = random.integers([5, 6, 34])
        state = state_of(*rows, x=x, y=y, theme=theme, time=random.integers(99))
        np.testing.assert_allclose(observe(state), painted_by_pillow(state), atol=3)


def test_velocity_is_painted_in_the_standard_game_alone():
    state = state_of()
    state = state._replace(body=state.body._replace(vx=jnp.float32(0.25), vy=jnp.float32(-1.5)))
    frame, bare = (np.array(jax.jit(env.observe)(state)) for env in (CoinRun(), CoinRunPlatforms()))
    assert (frame[:13, :13] == int(255 * 0.75)).all() and (frame[:13, 13:26] == 0).all()
    frame[:13, :26] = bare[:13, :26]
    np.testing.assert_array_equal(frame, bare)
    assert len(np.unique(bare[:13, :13])) > 3


def test_the_art_varies():
    art, channels = atlas.atlas(1), np.uint32([0, 8, 16])
    views = atlas.backgrounds()[:, -64:-30, :64]
    for looks in (
        views,
        art.tiles[:, 0, world.SURFACE],
        art.agents[:, 0, 0],
        art.monsters[:, 0, 0, :, 10:15],
    ):
        colours = (looks[..., None] >> channels & 255).astype(int)
        assert min(np.abs(a - b).mean() for a, b in itertools.combinations(colours, 2)) > 6
    assert (atlas.backgrounds() >> 24 == 255).all() and not art.monsters[0, 0, 0, :, 0].any()


def test_the_large_picture_shows_the_same_scene():
    for env in (CoinRun(), CoinRunMaze()):
        state = state_of("  c  W", "#######  S o", x=4, y=2, theme=(3, 4, 21))
        large, small = env.render(state), jax.jit(env.observe)(state)
        assert large.shape == (512, 512, 3) and large.dtype == np.uint8
        assert np.abs(large.reshape(64, 8, 64, 8, 3).mean((1, 3)) - small).mean() < 6


def test_the_maze_has_the_originals_colours_and_scale():
    frame = np.array(CoinRunMaze().observe(state_of("#", " o")))
    assert frame[32, [24, 32, 40, 47]].tolist() == [
        [150] * 3,
        [0, 255, 199],
        [255, 255, 0],
        [30] * 3,
    ]
    assert (frame[24, 32] == 150).all() and (frame[32] == [0, 255, 199]).all(1).sum() == 8


def test_the_symbolic_view_shows_what_lies_around():
    env = CoinRun(view="symbolic")
    obs = np.array(env.observe(state_of("   o", "H c S W", x=2)))
    assert env.observation_space.contains(obs)
    solid, *others = obs[:-6].reshape(6, 13, 13)
    assert solid[7:].all() and solid[:, :5].all() and not solid[:7, 5:].any()
    assert [np.argwhere(plane).tolist() for plane in others] == [
        [[6, 7]], [[6, 5]], [[5, 8]], [[6, 9]], [[6, 11]]
    ]  # fmt: skip


@pytest.mark.parametrize("rewards", [True, False])
def test_the_last_coin_is_worth_ten_and_ends_the_episode_at_once(rewards):
    step = jax.jit(CoinRunPlatforms(view="symbolic", rewards=rewards).step)
    state, earned = state_of("   o   o"), []
    for _ in range(30):
        state, out = step(state, RIGHT, None)
        earned.append(float(out.reward))
        if out.terminated:
            break
    assert [reward for reward in earned if reward] == [1, 10] * rewards and out.info["success"]
    _, out = step(state_of("S  o"), RIGHT, None)
    assert out.terminated and not out.reward and not out.info["success"]


def test_make_vec_resets_the_lanes_that_ended_and_repeats_from_a_seed():
    envs = gymnasium.make_vec("canter/CoinRun-v0", 40, num_levels=7, max_episode_steps=50)

    def play():
        obs, _ = envs.reset(seed=1)
        return obs, [envs.step(np.full(40, 1 + 3 * (time % 2))) for time in range(120)]

    (start, steps), (_, again) = play(), play()
    starts = {frame.tobytes() for frame in start}
    assert len(starts) == 7 and envs.observation_space.contains(start)
    ages = np.zeros(40)
    for (_, _, *flags, _), (obs, reward, _, truncated, info) in itertools.pairwise(steps):
        ended = flags[0] | flags[1]
        assert all(frame.tobytes() in starts for frame in obs[ended]) and not reward[ended].any()
        np.testing.assert_array_equal(info["success"] & info["_success"], reward == 10)
        assert info["level_seed"].max() < 7
        ages = np.where(ended, -1, ages + 1)
        assert (truncated == (ages == 49)).all()
    assert sum(step[1].sum() for step in steps) > 300
    np.testing.assert_array_equal(steps[-1][0], again[-1][0])


def test_a_single_environment_renders_and_times_out():
    env = gymnasium.make("canter/CoinRunMaze-v0", render_mode="rgb_array", high_difficulty=True)
    env.reset(seed=0)
    assert env.render().shape == (512, 512, 3)
    assert [env.step(0)[3] for _ in range(500)] == [False] * 499 + [True]
    with pytest.raises(canter.SettingError, match="Did you mean 'num_levels'"):
        gymnasium.make("canter/CoinRun-v0", num_level=3)
