import jax
import jax.numpy as jnp
import numpy as np
import pytest

from canter.envs.driving import BARREL, BARRELS, CAR, EDGE, GAP, RAYS, SIGHT, SPEED, Driving, Road

KEY = jax.random.key(0)


def road(barrel, along=0.0, across=0.0, heading=0.0):
    return Road(jnp.array([along, across]), jnp.array(heading), jnp.array([barrel]))


def steps_survived(env, starts, steer):
    def step(state, _):
        state, outcome = env.step(state, steer(env.observe(state)), KEY)
        return state, outcome

    outcomes = jax.jit(jax.vmap(lambda x: jax.lax.scan(step, x, length=200)[1]))(starts)
    np.testing.assert_array_equal(outcomes.reward, ~outcomes.terminated)
    assert np.abs(outcomes.obs).max() <= 1
    return np.cumprod(outcomes.reward, axis=1).sum(1)


def test_ranges_agree_with_marching_along_each_ray():
    state = jax.jit(Driving().reset)(KEY)[0]
    state = state._replace(place=jnp.array([BARRELS * GAP + 8.8, 0.3]), heading=jnp.array(0.4))
    reach, angles = np.linspace(0, SIGHT, 2001)[:, None], 0.4 + RAYS
    points = np.stack([8.8 + reach * np.cos(angles), 0.3 + reach * np.sin(angles)], axis=-1)
    inside = np.linalg.norm(points[:, :, None] - np.array(state.barrels), axis=-1) < BARREL
    blocked = inside.any(-1) | (np.abs(points[..., 1]) > EDGE)
    assert inside.any()
    expected = np.where(blocked, reach, SIGHT).min(0)
    np.testing.assert_allclose(jax.jit(Road.ranges)(state), expected, atol=0.005)


def test_a_barrel_or_an_edge_ends_the_episode():
    roads = road([3.0, 0.0]), road([3.0, 1.0]), road([30.0, 0.0], heading=np.pi / 2)
    starts = jax.tree.map(lambda *x: jnp.stack(x), *roads)
    expected = [(3 - BARREL - CAR) // SPEED, 200, (EDGE - CAR) // SPEED]
    assert steps_survived(Driving(), starts, lambda obs: 1).tolist() == expected


def test_the_car_cannot_circle():
    start = jax.tree.map(lambda x: x[None], road([30.0, 0.0], across=CAR - EDGE))
    assert steps_survived(Driving(), start, lambda obs: 0)[0] < 32  # half a turn


@pytest.mark.parametrize("continuous", [False, True])
def test_the_keys_steer_as_they_say(continuous):
    env, start = Driving(continuous), road([3.0, 0.0])
    step = jax.jit(lambda action: env.step(start, action, KEY)[0].place[1])
    across = {k: step(jnp.reshape(x, env.action_space.shape)) for k, x in env.keys().items()}
    assert across["left"] > across["none"] == 0 > across["right"]


def test_the_picture_shows_the_barrel_on_its_side():
    picture = Driving().render(road([2.5, 1.0]))
    rows, columns = np.nonzero((picture == (0xC8, 0x40, 0x3A)).all(-1))
    assert picture.shape == (400, 600, 3)
    np.testing.assert_allclose([rows.mean(), columns.mean()], [200 - 600 / 9, 300], atol=2)
