"""The generators, against the original's table and rules."""

import zlib
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage
from scipy.sparse import coo_array, csgraph

import canter
from canter.envs.coinrun import maze, physics, platforms, standard, world
from canter.envs.coinrun.games import CoinRun
from canter.envs.coinrun.options import GameOptions
from canter.envs.coinrun.world import is_crate, is_solid


@cache
def made(make, count, hardest=False):
    seeds = np.arange(count, dtype=np.uint32)
    return jax.tree.map(np.array, jax.jit(jax.vmap(partial(make, hardest=hardest)))(seeds))


@pytest.mark.parametrize(
    ("difficulty", "sections", "widths", "rises", "saws", "walkers"),
    [
        (1, [1], [3, 4], [1, 2, 3, 4], 0.2, 0.1),
        (2, [2, 3], [3, 4, 5, 6], [1, 2, 3, 4], 0.4, 0.2),
        (3, [3, 4, 5], [4, 5, 6, 7, 8, 9], [2, 3, 4, 5], 0.6, 0.3),
    ],
)
def test_the_table_of_difficulties(difficulty, sections, widths, rises, saws, walkers):
    plans = made(standard.lay_out, 30_000)
    chosen = plans.difficulty == difficulty
    assert chosen.mean() == pytest.approx(1 / 3, abs=0.01)
    width, height, saw, walker = (
        x[chosen] for x in (plans.width, plans.height, plans.saw, plans.walker)
    )
    used, gap = width > 0, (plans.gap[1] - plans.gap[0])[chosen]
    for values, expected in (
        (used.sum(1), sections),
        (width[used], widths),
        (height[:, 0] - 1, rises),
    ):
        found, counts = np.unique(values, return_counts=True)
        assert found.tolist() == expected
        np.testing.assert_allclose(counts / counts.sum(), 1 / len(expected), atol=0.02)
    assert np.diff(height).max() <= rises[-1] and height.min() >= 1 and height.max() <= 24
    eligible = (width > 7) & (height > 3)
    assert not gap[~eligible].any() and eligible.any() == (difficulty == 3)
    if difficulty == 3:
        assert (gap[eligible] > 0).mean() == pytest.approx(0.85, abs=0.015) and gap.max() == 7
    room = (width > 3) & (gap == 0)
    assert not saw[~room].any() and not walker[~room].any()
    assert (walker[room] > 0).mean() == pytest.approx(walkers, abs=0.015)
    assert (saw[room & (walker == 0)] > 0).mean() == pytest.approx(saws, abs=0.02)


def test_high_difficulty_is_always_the_third():
    assert (made(standard.lay_out, 100, True).difficulty == 3).all()


def test_the_grid_is_what_its_plan_says():
    plans, levels = made(standard.lay_out, 30_000), made(standard.generate, 1000)
    for index, grid in enumerate(levels.grid):
        plan = jax.tree.map(lambda leaf, index=index: leaf[index], plans)
        expected, walkers = np.zeros((64, 64), np.uint8), set()
        expected[0] = world.INTERIOR
        for i in np.flatnonzero(plan.width):
            left, top, gap = plan.left[i], plan.height[i], slice(plan.gap[0][i], plan.gap[1][i])
            expected[:top, left : left + plan.width[i]] = world.INTERIOR
            expected[1:, gap] = world.EMPTY
            if plan.hazard == standard.LAVA:
                expected[1 : plan.lava[i] + 1, gap] = world.LAVA
            elif plan.hazard == standard.SAWS:
                expected[1, gap] = world.SAW
            else:
                walkers |= {(x, 1) for x in range(gap.start + 1, gap.stop - 1)}
            step = slice(plan.step[0][i], plan.step[1][i])
            assert (step.stop > step.start) == (gap.stop - gap.start > 4)
            assert step.start == step.stop or gap.start < step.start < step.stop < gap.stop
            expected[top - 1, step] = world.INTERIOR
            expected[top, plan.saw[i]] = world.SAW
            walkers |= {(plan.walker[i], top)} if plan.walker[i] else set()
            for column, pile in zip(plan.crates[0][:, i], plan.crates[1][:, i], strict=True):
                expected[top : top + pile, column] = world.CRATE
        end = 5 + plan.width.sum()
        expected[:top, end], expected[top, end] = world.INTERIOR, world.COIN
        expected[:, [0, end + 1, 63]] = expected[63] = world.INTERIOR
        plain = np.where(is_solid(grid), world.INTERIOR, np.minimum(grid, world.CRATE))
        np.testing.assert_array_equal(
            np.where(plain == world.LAVA_TOP, world.LAVA, plain), expected
        )
        x, y = levels.monsters.x[index], levels.monsters.y[index]
        assert set(zip(x[y > 0], y[y > 0], strict=True)) == walkers
    assert (levels.monsters.look < world.FLYER).all()
    assert len(np.unique(levels.monsters.look)) == 9
    assert len(np.unique(levels.grid[is_crate(levels.grid)])) == 4


def find_actions(level, key, crowd=32, steps=300):
    """How the first of a crowd of random players won. One that dies or lags may copy another."""
    moves = jnp.array([1, 1, 1, 1, 1, 4, 4, 0, 2, 3, 5, 6])

    def step(loop):
        time, monsters, bodies, last, history, _ = loop
        fresh, keep, donor = jax.random.bits(jax.random.fold_in(key, time), (3, crowd)) >> 1
        actions = jnp.where(keep % 2 == 0, last, moves[fresh % len(moves)])
        now = level._replace(monsters=monsters)
        after, bodies, died = jax.vmap(partial(physics.run_and_jump, now))(bodies, actions)
        alive = jnp.argsort(died, stable=True)[donor % jnp.maximum((~died).sum(), 1).astype("u4")]
        lags = (bodies.x[alive] > bodies.x + 1) & (keep % 23 == 0)
        source = jnp.where(died | lags, alive, jnp.arange(crowd))
        history = history.at[time].set(jnp.stack([source, actions[source]]))
        won = jnp.where(died, False, after.coins == 0)[source]
        bodies = jax.tree.map(lambda leaf: leaf[source], bodies)
        monsters = physics.move_monsters(level.grid, monsters)
        return time + 1, monsters, bodies, actions[source], history, won

    bodies = jax.vmap(lambda _: physics.Body.at(level.spawn, 1))(jnp.arange(crowd))
    history, nobody = jnp.zeros((steps, 2, crowd), int), jnp.zeros(crowd, bool)
    start = 0, level.monsters, bodies, jnp.ones(crowd, int), history, nobody
    time, *_, history, won = jax.lax.while_loop(
        lambda x: (x[0] < steps) & ~x[-1].any(), step, start
    )

    def back(player, step):
        source, action = history[step, :, player]
        return jnp.where(step < time, source, player), action

    return jax.lax.scan(back, won.argmax(), jnp.arange(steps), reverse=True)[1]


def test_at_least_99_percent_of_1000_standard_levels_can_be_won():
    """The search only proposes actions. What counts is their replay in the game itself."""
    env = CoinRun(view="symbolic")

    def wins(state, attempt):
        actions = find_actions(state.level, jax.random.key(attempt))

        def step(loop):
            state, step = env.step(loop[0], actions[loop[0].time], None)
            return state, step.terminated, step.reward

        loop = state, False, jnp.float32(0)
        return jax.lax.while_loop(lambda x: ~x[1] & (x[0].time < len(actions)), step, loop)[2] == 10

    def won(seed):
        state = env.start(seed)
        return jax.lax.while_loop(
            lambda x: ~x[1] & (x[0] < 30), lambda x: (x[0] + 1, wins(state, x[0])), (0, False)
        )[1]

    solved = int(jax.jit(partial(jax.lax.map, won))(np.arange(1000, dtype=np.uint32)).sum())
    print(solved)
    assert solved >= 990


def test_platform_levels_keep_their_rules():
    levels = made(platforms.generate, 200)
    grid, monsters = levels.grid, levels.monsters
    assert (levels.coins == (grid == world.COIN).sum((1, 2))).all() and np.median(levels.coins) > 8
    assert levels.spawn.min() >= 1 and levels.spawn.max() <= 62 and len(set(levels.spawn)) > 50
    assert not grid[:, 62, 1:63].any() and is_solid(grid[:, [0, 63]]).all()
    index, y, x = np.nonzero(grid == world.COIN)
    assert (y > 2).all() and not grid[index, y + 1, x].any()
    for dx in (-1, 0, 1):
        under = grid[index, y - 1, x + dx]
        assert (is_solid(under) | is_crate(under)).all()
        assert dx == 0 or not grid[index, y, x + dx].any()
    ladders = grid == world.LADDER
    assert ladders.any((1, 2)).mean() > 0.9 and not (ladders[..., 1:] & ladders[..., :-1]).any()
    runs = ndimage.label(ladders, np.pad(np.ones((1, 3, 1)), [(1, 1), (0, 0), (1, 1)]))[0]
    assert np.bincount(runs.ravel())[1:].min() >= 6
    under = grid[:, :-1][is_crate(grid[:, 1:])]
    assert (is_solid(under) | is_crate(under)).all()
    assert not (is_solid(grid[:, 1:]) & (grid[:, :-1] == world.SURFACE)).any()
    index, slot = np.nonzero(monsters.y > 0)
    x, y = monsters.x[index, slot].astype(int), monsters.y[index, slot]
    flies = monsters.look[index, slot] == world.FLYER
    assert (is_solid(grid[index, y - 1, x]) == ~flies).all() and 0.1 < flies.mean() < 0.6
    assert (monsters.y[:, -1] < 0).all()  # so no flyer lacked a slot


def test_mazes_are_perfect_and_of_every_odd_size_from_3_to_25():
    sides = []
    for grid in made(maze.generate, 300).grid:
        free = ~is_solid(grid)
        sides.append(side := free.any(0).sum())
        assert free[1 : side + 1 : 2, 1 : side + 1 : 2].all() and ndimage.label(free)[1] == 1
        assert (free[1:] & free[:-1]).sum() + (free[:, 1:] & free[:, :-1]).sum() == free.sum() - 1
        assert (grid == world.COIN).sum() == 1 and free.sum() == 2 * ((side + 1) // 2) ** 2 - 1
    assert sorted(set(sides)) == list(range(3, 26, 2))


def test_a_maze_is_the_tree_that_kruskals_method_gives():
    for seed in range(5):
        ranks = np.random.default_rng(seed).permutation(len(maze.ONE))
        opened = jax.jit(maze.spanning_tree)((ranks << 9 | np.arange(len(ranks))).astype(np.uint32))
        graph = coo_array((ranks + 1, (maze.ONE, maze.OTHER)), (169, 169))
        assert set(ranks[opened] + 1) == set(csgraph.minimum_spanning_tree(graph).data)


@pytest.mark.parametrize(
    ("game", "checksum"),
    [(standard, 1924112689), (platforms, 2836020756), (maze, 1779378175)],
    ids=["standard", "platforms", "maze"],
)
def test_a_seed_fixes_its_level_on_any_device_and_under_any_jax(game, checksum):
    with jax.default_device(jax.devices()[-1]):
        alone = jax.jit(partial(game.generate, hardest=False))
        levels = [jax.tree.leaves(alone(np.uint32(seed))) for seed in range(20)]
    assert zlib.crc32(b"".join(np.array(x).tobytes() for one in levels for x in one)) == checksum


def test_level_sets_have_their_size_nest_and_never_hold_a_test_level():
    bits = np.random.default_rng(0).integers(2**32, size=20_000, dtype=np.uint32)

    def seeds(**options):
        return set(GameOptions(**options).pick_level(bits).tolist())

    assert seeds(num_levels=500) == set(range(500))
    assert seeds(num_levels=10, level_seed=7) < seeds(num_levels=50, level_seed=7)
    assert not seeds(num_levels=500, level_seed=7) & seeds(num_levels=500, level_seed=8)
    assert len(seeds()) > 19_990 and len(seeds(num_levels=5, split="test")) > 19_990
    for options in ({}, {"num_levels": 2**30, "level_seed": 2**40 - 1}):
        assert GameOptions(**options).seeds[-1] < GameOptions(split="test", **options).seeds[0]
    with pytest.raises(canter.SettingError, match="num_levels"):
        GameOptions(num_levels=2**31)


def test_themes_vary_and_held_out_ones_are_never_trained_on():
    def looks(**options):
        themes = jax.vmap(GameOptions(**options).theme)(np.arange(1000, dtype=np.uint32))
        return [set(part.tolist()) for part in themes]

    assert looks() == [set(range(count)) for count in (5, 6, 34)]
    assert looks(hold_out_themes=True) == [set(range(count)) for count in (2, 3, 17)]
    held_out = [{2, 3, 4}, {3, 4, 5}, set(range(17, 34))]
    assert looks(hold_out_themes=True, split="test") == held_out
    assert not GameOptions(high_difficulty="test").hardest
    assert GameOptions(high_difficulty="test", split="test").hardest
