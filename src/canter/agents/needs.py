"""What methods need of an action space."""

import math

import numpy as np

from canter.core.agent import Agent
from canter.core.errors import SettingError
from canter.core.spec import Spec

MOST_ACTIONS = 4096


def require_discrete(agent: Agent, spec: Spec) -> None:
    name, actions = type(agent).__name__, spec.actions
    if actions.dimensions:
        raise SettingError(
            f"{name} needs discrete actions, but the action space is {actions.space}. "
            f"Use {'IQL' if agent.offline else 'PPO' if actions.sizes else 'SAC or PPO'}."
        )
    require_few_choices(agent, spec, "MARWIL" if agent.offline else "PPO")


def require_few_choices(agent: Agent, spec: Spec, instead: str) -> None:
    name, actions = type(agent).__name__, spec.actions
    if (count := math.prod(actions.sizes)) > MOST_ACTIONS:
        raise SettingError(
            f"{name} learns a value for each joint action, up to {MOST_ACTIONS}, but "
            f"{actions.space} has {count}. Use {instead}."
        )


def require_bounded(agent: Agent, spec: Spec) -> None:
    name, actions = type(agent).__name__, spec.actions
    if actions.sizes:
        raise SettingError(
            f"{name} needs continuous actions, but the action space is {actions.space}. "
            f"Use {'IQL' if agent.offline else 'PPO' if actions.dimensions else 'PPO or DQN'}."
        )
    for i in np.flatnonzero(~actions.bounded):
        raise SettingError(
            f"{name} needs bounded actions, but dimension {i} of the action space is "
            f"({actions.low[i]}, {actions.high[i]}). Bound the Box, set "
            f"action_range=(low, high), or use {'IQL' if agent.offline else 'PPO'}."
        )
