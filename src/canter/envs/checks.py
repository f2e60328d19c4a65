"""Checks on what simulators return, before any of it reaches a method."""

import math
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from canter.core.errors import EnvError
from canter.core.observations import BadValue, Observation
from canter.core.spec import Spec

NO_LEGAL_ACTION = "the action mask allows no action, although the episode goes on"


def blame(error: BadValue, step: int) -> EnvError:
    """The error for a bad value, with its environment and that one's step, counted from 1."""
    who = "The environment" if error.row is None else f"Environment {error.row}"
    when = f"at step {step}" if step else "at its first reset"
    return EnvError(f"{who} broke its contract {when}: {error}. Fix the environment.")


def checked_rewards(values: Any, lanes: int) -> np.ndarray:
    try:
        rewards = np.array(values, np.float64).reshape(lanes)
    except ValueError, TypeError:
        if isinstance(values, list) and len(values) == lanes > 1:  # perhaps 0.0 beside [1.0]
            return np.concatenate([checked_rewards(value, 1) for value in values])
        found = " ".join(reprlib.repr(values).split())
        raise BadValue(f"the reward is {found}, not one number for each environment") from None
    if not math.sqrt(rewards.dot(rewards)) < 1e38:
        lane = int(np.argmax(~(np.abs(rewards) < 1e38 / lanes)))
        raise BadValue(f"the reward is {str(rewards[lane]).replace('nan', 'NaN')}", lane)
    return rewards


def checked_flags(values: Any, lanes: int) -> np.ndarray:
    flags = np.array(values, bool)
    if flags.size != lanes:
        raise BadValue(f"terminated and truncated need {lanes} values each, not {flags.size}")
    return flags.reshape(lanes)


def require_legal_action(spec: Spec, obs: Observation, where: Any = True) -> None:
    if spec.obs.masks:
        for lane in np.flatnonzero(spec.stuck(obs) & where):
            raise BadValue(NO_LEGAL_ACTION, int(lane))


def checked_start(spec: Spec, encode: Callable[[Any], Observation], raw: Any) -> Observation:
    """The observations of a batch's first reset, encoded and checked."""
    try:
        obs = encode(raw)
        require_legal_action(spec, obs)
    except BadValue as error:
        raise blame(error, 0) from None
    return obs
