"""Which keys take which actions, and a person as a player."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.vector.utils import concatenate, create_empty_array

from canter.core.errors import SettingError
from canter.core.observations import Observation
from canter.core.parsing import literal, split_items
from canter.viewing.stage import Player, Stage
from canter.viewing.window import Window

Bindings = dict[frozenset[str], Any]
NO_KEY = "none"
PAIRS = (("left", "right"), ("down", "up"), ("a", "d"), ("s", "w"))  # for a Box's dimensions


def bindings_for(stage: Stage, window: Window, given: str | Mapping[Any, Any] | None) -> Bindings:
    """The user's, or the environment's own, or else digits for choices and arrows for a Box."""
    space = stage.envs.action_space
    if isinstance(given, str):
        pairs = [part.partition("=") for part in split_items(given)]
        given = {keys: literal(action) for keys, _, action in pairs}
    bindings = {}
    for keys, action in (given or _own(stage) or _usual(space)).items():
        names = keys.lower().split("+") if isinstance(keys, str) else np.ravel(keys).tolist()
        names = [name.strip() if isinstance(name, str) else name for name in names]
        if isinstance(space, Box) and np.size(action) == np.prod(space.shape):
            action = np.reshape(action, space.shape)
            action = action.astype(space.dtype) if action.dtype.kind in "iuf" else None
        if action is None or not space.contains(action):
            raise SettingError(f"The action of the key {keys} is not in {space}. Write KEY=ACTION.")
        bindings[frozenset(window.key_name(name) for name in names if name != NO_KEY)] = action
    return bindings


def describe(bindings: Bindings) -> str:
    each = (f"{'+'.join(sorted(keys)) or NO_KEY}={action}" for keys, action in bindings.items())
    return f"Keys: {', '.join(each)}. Escape ends the game."


def person(stage: Stage, window: Window, bindings: Bindings) -> Player:
    """The binding with most of the held keys wins. Until a legal one is held, the game waits."""
    space, spec = stage.envs.action_space, stage.spec

    def is_legal(action: Any, obs: Observation) -> bool:
        if not (spec.obs.masks and isinstance(space, Discrete)):
            return True
        return bool(spec.mask(obs)[0, action - space.start])

    def player(obs: Observation, first: bool) -> Any:
        while True:
            held = window.keys()
            able = [k for k, action in bindings.items() if k <= held and is_legal(action, obs)]
            if able:
                batch: Any = create_empty_array(space, 1)
                return concatenate(space, [bindings[max(able, key=len)]], batch)
            window.wait()

    return player


def _own(stage: Stage) -> Mapping[Any, Any]:
    if stage.camera is None:
        return stage.envs.keys()
    if not stage.camera.has_wrapper_attr("get_keys_to_action"):
        return {}
    return stage.camera.get_wrapper_attr("get_keys_to_action")()


def _usual(space: Any) -> dict[str, Any]:
    if isinstance(space, Discrete) and space.n <= 10:
        return {str(digit): space.start + digit for digit in range(space.n)}
    if not (isinstance(space, Box) and space.is_bounded() and space.low.size <= len(PAIRS)):
        raise SettingError(f"There are no usual keys for {space}. Give them: --keys left=0,right=1")
    ways = [
        [(less, low), (NO_KEY, np.clip(0, low, high)), (more, high)]
        for (less, more), low, high in zip(PAIRS, space.low.flat, space.high.flat, strict=False)
    ]
    combinations = (zip(*way, strict=True) for way in itertools.product(*ways))
    return {"+".join(keys): np.array(action) for keys, action in combinations}
