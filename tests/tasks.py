"""Gymnasium environments for tests. This module imports no JAX, as a user's would not."""

import os
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


class Counter(gymnasium.Env):
    """Observes its step count, pays 1, 2, 3, ..., and writes over one array as it goes."""

    def __init__(self, length=3, terminates=False):
        self.observation_space, self.action_space = Box(0, 1000, (1,)), Discrete(2)
        self.length, self.terminates, self.obs = length, terminates, np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.obs[:] = 0
        return self.obs, {}

    def step(self, action):
        self.obs += 1
        over = bool(self.obs[0] >= self.length)
        return (
            self.obs,
            float(self.obs[0]),
            over and self.terminates,
            over and not self.terminates,
            {},
        )


class Anything(gymnasium.Env):
    """Random observations of any space. It refuses an action outside its action space."""

    def __init__(self, observation_space=None, action_space=None):
        self.observation_space = (
            Box(-1, 1, (2,)) if observation_space is None else observation_space
        )
        self.action_space = Discrete(2) if action_space is None else action_space
        self.actions, self.time = [], 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action)
        self.time += 1
        return self.observation_space.sample(), 1.0, False, self.time == 5, {}

    def pid(self):
        return os.getpid()

    def has_jax(self):
        return "jax" in sys.modules


class OneLegal(gymnasium.Env):
    """One action in five is legal, and any other is an error. Only the mask tells which."""

    def __init__(self, in_obs=True):
        self.action_space, self.in_obs = Discrete(5, start=-2), in_obs
        self.observation_space = Box(0, 1, (1,))
        if in_obs:
            mask = Box(0, 1, (5,), np.int8)
            self.observation_space = Dict(x=self.observation_space, action_mask=mask)
        else:
            self.action_masks = self.mask

    def mask(self):
        return (np.arange(5) == self.legal) & (self.time < 4)  # nothing is legal after the end

    def observe(self):
        self.legal, x = self.np_random.integers(5), np.ones(1, np.float32)
        return {"x": x, "action_mask": self.mask().astype(np.int8)} if self.in_obs else x

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert action + 2 == self.legal, "illegal action"
        self.time += 1
        return self.observe(), 1.0, self.time == 4, False, {}


class Faulty(Counter):
    """Misbehaves at its `at`-th step: every time, or only in whichever copy first takes `once`."""

    def __init__(self, how="raise", at=4, once=None, pause=0.0):
        super().__init__(length=10)
        self.how, self.at, self.once, self.pause, self.steps = how, at, once, pause, 0

    def is_due(self):
        try:
            return self.steps == self.at and not (
                self.once and Path(self.once).touch(exist_ok=False)
            )
        except FileExistsError:
            return False

    def step(self, action):
        time.sleep(self.pause)
        self.steps += 1
        obs, reward, *rest = super().step(action)
        if self.is_due():
            if self.how == "raise":
                raise RuntimeError("the boiler burst")
            if self.how == "exit":
                os._exit(7)
            if self.how == "hang":
                time.sleep(10_000)
            obs = {"shape": np.zeros(2), "nan_obs": obs * np.nan}.get(self.how, obs)
            reward = np.nan if self.how == "nan" else reward
        return obs, reward, *rest


class Licensed(Anything):
    """Notes in a file each time that a licence is taken or given back."""

    def __init__(self, ledger, pause=0.0):
        super().__init__()
        self.ledger, self.pause = Path(ledger), pause
        self.note(1)

    def note(self, change):
        with self.ledger.open("a") as file:
            file.write(f"{change}\n")

    def step(self, action):
        time.sleep(self.pause)
        return super().step(action)

    def close(self):
        self.note(-1)


def noisy():
    print("hello from the simulator")
    os.write(1, b"and from its C library\n")
    return Counter()


class Walk(gymnasium.Env):
    """Five steps along a line, drawn as a bar. Its info tells of each step, and of the last."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, stride=1.0, label=""):
        self.observation_space, self.action_space = Box(0, 5, (1,)), Discrete(2)
        self.stride = stride

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {"gain": 1000}

    def step(self, action):
        self.time += 1
        info = {"gain": self.stride * self.time**2, "body": {"mass": 7}}
        if self.time == 5:
            info |= {"distance": 5 * self.stride, "is_success": self.stride > 1}
        return np.full(1, self.time, np.float32), float(action), self.time == 5, False, info

    def render(self):
        assert self.render_mode == "rgb_array"
        picture = np.zeros((301, 255, 3), np.uint8)
        picture[: 50 * self.time + 10] = 255, 128, 0
        return picture


class Reach(gymnasium.Env):
    """A goal environment: walk along a line to a mark. Its methods take one pair of goals."""

    def __init__(self):
        place = Box(-9, 9, (1,), np.float64)
        self.observation_space = Dict(observation=place, achieved_goal=place, desired_goal=place)
        self.action_space = Box(-1, 1, (1,))

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.1)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def observe(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": self.goal}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal, self.time = np.zeros(1), self.np_random.uniform(-3, 3, 1), 0
        return self.observe(), {}

    def step(self, action):
        self.place, self.time = self.place + action, self.time + 1
        won = self.compute_terminated(self.place, self.goal, {})
        return self.observe(), won - 1.0, won, self.time == 8, {"is_success": won}


class Paced(Faulty):
    """Whichever copy is made first is slow, shows it, and fails once."""

    def __init__(self):
        super().__init__(at=4, once="once")
        self.pause = 0.05 * self.is_first()
        self.at *= bool(self.pause)

    def is_first(self):
        try:
            return not Path("first").touch(exist_ok=False)
        except FileExistsError:
            return False

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward + 100 * bool(self.pause), *rest
