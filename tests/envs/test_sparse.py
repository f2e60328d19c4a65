from collections import deque

import gymnasium
import jax
import numpy as np
import pytest

from canter.envs.coinrun.games import CoinRunMaze
from canter.envs.labyrinth import MOVES, Maze
from canter.envs.sparse import Chain, SparsePendulum

KEY = jax.random.key(0)


def route(maze):
    """The actions to each room, by breadth-first search."""
    routes, queue = {(0, 0): []}, deque([np.zeros(2, int)])
    while queue:
        room = queue.popleft()
        for action, move in enumerate(MOVES):
            if maze.free[tuple(1 + 2 * room + move)] and tuple(room + move) not in routes:
                routes[tuple(room + move)] = [*routes[tuple(room)], action]
                queue.append(room + move)
    return routes


def played(name, actions, **options):
    env = gymnasium.make(f"canter/{name}", **options)
    env.reset(seed=0)
    steps = [env.step(action) for action in actions]
    assert all(step[0] in env.observation_space for step in steps)
    return steps


@pytest.mark.parametrize("layout", range(3))
def test_a_maze_is_a_tree_whose_goal_is_its_farthest_room(layout):
    maze = Maze(size=7, layout=layout)
    routes = route(maze)
    assert len(routes) == 49
    assert maze.free.sum() == 49 + 48
    assert len(routes[tuple(maze.goal)]) == max(map(len, routes.values()))


@pytest.mark.parametrize("rewards", [True, False])
def test_only_the_goal_pays(rewards):
    actions = route(Maze())[tuple(Maze().goal)]
    steps = played("Maze-v0", actions, rewards=rewards, view="pixels")
    assert [step[1:3] for step in steps] == [(0, False)] * (len(actions) - 1) + [(rewards, rewards)]
    assert len({step[0].tobytes() for step in steps}) == len(steps)


def test_the_television_shows_noise_in_its_room_alone():
    (there,) = route(Maze())[tuple(Maze().screen)]
    steps = played("Maze-v0", [there, (there + 2) % 4, there], television=True)
    first, away, second = (step[0]["screen"] for step in steps)
    assert first.all()
    assert (first != second).all()
    assert not away.any()


def test_depth_is_how_far_one_can_walk():
    game = CoinRunMaze(view="symbolic", high_difficulty=True)
    step, found = jax.jit(game.step), set()
    for seed in range(4):
        start, _ = jax.jit(game.reset)(jax.random.key(seed))
        depth = step(start, 0, KEY)[1].info["depth"]
        for way, name in enumerate(["up", "right", "down", "left"]):
            state = start
            for _ in range(8):
                state, _ = step(state, game.keys()[name], KEY)
            walked = abs(state.body.x - start.body.x) + abs(state.body.y - start.body.y)
            assert walked == depth[way]
            found.add(int(walked))
    assert len(found) > 2


def test_the_chain_pays_at_its_end_and_stops_after_twice_its_length():
    onward = Chain(9).onward
    assert 0 < onward.sum() < 9
    assert [step[1] for step in played("Chain-v0", onward, length=9)] == [0] * 8 + [1]
    assert [step[3] for step in played("Chain-v0", [1 - onward[0]] * 18, length=9)][-2:] == [0, 1]


def test_the_corridors_can_be_passed_but_not_their_walls():
    def end(*legs):
        actions = [np.array(push, np.float32) for push, count in legs for _ in range(count)]
        return played("Corridors-v0", actions)

    assert end(((0, 1), 50))[-1][0][1] < 1
    legs = ((1, 0), 25), ((0, 1), 15), ((-1, 0), 28), ((0, 1), 12), ((1, 0), 25)
    assert any(step[2] for step in end(*legs))


def test_the_pendulum_pays_only_once_it_is_pumped_upright():
    game, paid = SparsePendulum(), []
    step, (state, _) = jax.jit(game.step), game.reset(KEY)
    while not any(paid) and len(paid) < 200:
        short = 15 - 15 * np.cos(state[0]) - state[1] ** 2 / 2  # of the energy that it needs
        state, outcome = step(state, 2 * np.sign(short * state[1:]), KEY)
        paid.append(float(outcome.reward))
    assert outcome.terminated and outcome.obs[0] > 0.95
    assert len(paid) > 50 and sum(paid) == 1
