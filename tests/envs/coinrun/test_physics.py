"""The original's rules, and the figures that follow from them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from canter.envs.coinrun import physics, world
from canter.envs.coinrun.physics import Body

NONE, RIGHT, LEFT, JUMP, RIGHT_JUMP, LEFT_JUMP, DOWN = range(7)
SIGNS = {
    "#": world.SURFACE,
    "c": world.CRATE,
    "H": world.LADDER,
    "o": world.COIN,
    "~": world.LAVA_TOP,
    "S": world.SAW,
}


def level_of(*rows):
    """A level from a picture whose lower left corner is (1, 1). W is a walker, and F a flyer."""
    grid, monsters = np.zeros((64, 64), np.uint8), [(5, world.ABSENT, 0)]
    for y, row in enumerate(reversed(rows), 1):
        for x, sign in enumerate(row, 1):
            grid[y, x] = SIGNS.get(sign, world.EMPTY)
            monsters += [(x, y, world.FLYER * (sign == "F"))] * (sign in "WF")
    x, y, look = jnp.array(monsters[-1:]).T
    grid = world.boxed(grid)
    return world.Level(
        grid, 1, (grid == world.COIN).sum(), world.place_monsters(grid, x, y, look, True)
    )


@jax.jit
def _play(level, body, actions):
    def step(state, action):
        level, body, died = physics.run_and_jump(*state, action)
        return (level, body), (body, died, level.coins, level.monsters.x[0])

    return jax.lax.scan(step, (level, body), actions)[1]


def play(actions, *rows, x=1, y=1):
    padded = np.pad(actions, (0, 200 - len(actions)))
    found = _play(level_of(*rows), Body.at(x, y), padded)
    return jax.tree.map(lambda leaf: np.array(leaf)[: len(actions)], found)


def test_the_first_step_escapes_the_dead_zone_and_top_speed_is_a_half():
    body = play([RIGHT] * 60 + [NONE] * 10)[0]
    assert body.vx[0] == np.float32(0.1)
    np.testing.assert_allclose(body.vx[:60], 0.5 * (1 - 0.8 ** np.arange(1, 61)), atol=1e-6)
    np.testing.assert_allclose(np.diff(body.x), body.vx[:-1], atol=1e-5)
    assert body.vx[66] > 0.1 and body.vx[67] == 0
    assert (body.y == 1).all()
    assert play([LEFT], x=9)[0].vx[0] == np.float32(-0.1)


@pytest.mark.parametrize("held", [1, 2, 30])
def test_the_jump_fires_on_release_and_its_apex_is_6_4_however_long_it_was_held(held):
    body = play([JUMP] * held + [NONE] * 20)[0]
    assert (body.y[:held] == 1).all()
    np.testing.assert_allclose(body.charge[:held], np.minimum(0.375 * np.arange(1, held + 1), 1.5))
    assert body.y[held] == 2.5
    assert body.y.max() - 1 == pytest.approx(6.4, abs=1e-5)
    assert body.y[-1] == 1 and body.vy[-1] == 0


def test_holding_jump_only_brakes():
    body = play([RIGHT] * 30 + [RIGHT_JUMP] * 10)[0]
    assert body.vx[30] == pytest.approx(0.8 * body.vx[29])
    assert body.vx[-1] == 0 and (body.y == 1).all()


def test_air_control_is_weak_and_falls_are_capped():
    body = play([RIGHT] * 20, y=50)[0]
    np.testing.assert_allclose(body.vx, 1 - 0.97 ** np.arange(1, 21), atol=1e-6)
    np.testing.assert_allclose(body.vy, np.maximum(-0.2 * np.arange(1, 21), -1.5), atol=1e-6)


@pytest.mark.parametrize(("height", "climbs"), [(5, True), (6, True), (7, False)])
def test_a_wall_stops_a_run_and_a_jump_clears_six_tiles(height, climbs):
    body = play([RIGHT] * 20 + [JUMP] + [RIGHT] * 20, *["   " + "#" * 20] * height)[0]
    assert body.x[19] == 3
    assert body.y[-1] == 1 + height * climbs


def test_a_running_jump_clears_the_widest_pit():
    actions = [RIGHT] * 20 + [RIGHT_JUMP] + [RIGHT] * 25
    body, died, *_ = play(actions, "#" * 9 + "~" * 7 + "#" * 20, y=2)
    assert not died.any() and body.x[-1] > 17
    assert play([RIGHT] * 46, "#" * 9 + "~" * 7 + "#" * 20, y=2)[1].any()


def test_a_ceiling_stops_a_jump_at_a_whole_row():
    body = play([JUMP] + [NONE] * 12, "###", "", "", "")[0]
    assert body.y.max() == 3 and body.vy[body.y.argmax()] == 0


def test_crates_are_one_way_floors():
    assert play([RIGHT] * 20, "  cc")[0].x[-1] > 7
    body = play([JUMP] + [NONE] * 20 + [DOWN] * 12, "c", "c")[0]
    assert body.y[20] == 3 and body.y[-1] == 1


def test_a_ladder_holds_and_climbs_at_0_4():
    body = play([NONE] * 2 + [JUMP] * 12 + [NONE] * 30 + [DOWN] * 5, *["H"] * 12)[0]
    assert not body.climbing[:2].any() and body.climbing[2:].all()
    np.testing.assert_allclose(body.vy[2:6], [0.2, 0.32, 0.392, 0.4], atol=1e-6)
    assert body.y[43] == pytest.approx(body.y[33], abs=1e-3) and body.y[43] > 5
    assert body.vy[-1] == pytest.approx(-0.4)


def test_each_coin_is_taken_once():
    body, _, coins, _ = play([RIGHT] * 30, "  o  o", "   o")
    assert coins[-1] == 0 and set(np.diff(coins, prepend=3)) == {0, -1}
    assert body.x[np.argmax(coins < 3)] < 3


def test_a_saw_kills_within_one_tile_and_cannot_be_stomped():
    body, died, *_ = play([RIGHT] * 20, "     S")
    assert body.x[died.argmax() - 2] <= 5 < body.x[died.argmax() - 1]
    assert play([NONE] * 8, "S", y=4)[1].any()
    assert not play([NONE] * 8, " S")[1].any()


def test_walkers_turn_at_ledges_and_flyers_only_at_walls():
    walker = play([NONE] * 200, "           W", "         #####", "")[3]
    assert 9.7 < walker.min() < 10 and 14 <= walker.max() < 14.3
    assert np.abs(np.diff(walker)).max() == pytest.approx(0.15, abs=1e-5)
    assert walker[0] == pytest.approx(12 + 0.9 * 0.01 + 0.1)
    flyer = play([NONE] * 200, "       #   F     #", "         #####", "")[3]
    assert 8.7 < flyer.min() < 9 and 17 <= flyer.max() < 17.3
    assert play([NONE] * 100, "   W  #")[1].any()


def test_the_maze_moves_by_whole_tiles_diagonals_included():
    level, body = level_of("# o", " # "), Body.at(1, 1)
    places = []
    for action in (RIGHT, JUMP, LEFT, RIGHT_JUMP, DOWN, RIGHT):
        level, body, died = physics.walk(level, body, action)
        places.append((int(body.x), int(body.y), int(level.coins)))
    assert places == [(1, 1, 1)] * 3 + [(2, 2, 1)] * 2 + [(3, 2, 0)] and not died
