"""What a method knows of its task."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from gymnasium import Space

from canter.core.actions import Actions
from canter.core.errors import SettingError
from canter.core.images import Image
from canter.core.observations import Observation, Observations
from canter.core.spaces import lies_within, space_from_json, space_to_json

FROM_LOG = {"spaces": "log"}  # the origin of spaces that only a log's values suggest


class Spec:
    """A task's two spaces. `stack` is how many frames canter stacked into each observation.

    `image_layout` is the order of every image's axes, or of each by name; by default their shapes
    tell. `overlay` is the rows and columns at an image's top left that show gauges, not the scene.
    `origin` is a benchmark's id and the options that training gave it, which scoring starts from.
    """

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        stack: int = 1,
        action_range: tuple[float, float] | None = None,
        image_layout: str | Mapping[str, str | None] | None = None,
        overlay: Sequence[int] = (0, 0),
        origin: Mapping[str, Any] | None = None,
    ) -> None:
        self.obs = Observations(observation_space)
        self.actions = Actions(action_space, action_range)
        self.stack, self.action_range = stack, action_range
        self.overlay, self.origin = (overlay[0], overlay[1]), dict(origin or {})
        self.images = {
            field.name: Image.of(
                field,
                stack > 1,
                image_layout[field.name] if isinstance(image_layout, Mapping) else image_layout,
            )
            for field in self.obs.fields
            if field.kind == "image" and len(field.shape) - (stack > 1) >= 2
        }
        sizes = self.actions.sizes
        flags = sum(math.prod(f.shape) for f in self.obs.fields if f.kind == "mask") // stack
        if self.obs.masks and flags != sum(sizes):
            raise SettingError(
                f"The action mask has {flags} entries, but {action_space} has {sum(sizes)} "
                "discrete options. Give one entry for each option of each choice, in order."
            )

    def __str__(self) -> str:
        return " ".join(f"observations {self.obs.space}, actions {self.actions.space}".split())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    @cached_property
    def _text(self) -> str:
        return json.dumps(self.to_json())

    def mask(self, obs: Observation) -> Any:
        """Which options are legal, bool [..., options], or None if the task has no mask."""
        parts = []
        for field in self.obs.fields:
            if field.kind == "mask":
                value = obs[field.name]
                lead = value.shape[: value.ndim - len(field.shape)]
                parts.append(value.reshape(*lead, self.stack, -1)[..., -1, :])  # the newest frame
        return parts[0].__array_namespace__().concatenate(parts, axis=-1) if parts else None

    def stuck(self, obs: Observation) -> Any:
        """Where the mask leaves some choice with no legal option, bool [...]."""
        mask, stuck = self.mask(obs), False
        ends = np.cumsum(self.actions.sizes)
        for start, end in zip(ends - self.actions.sizes, ends, strict=True):
            stuck = stuck | ~mask[..., start:end].any(-1)
        return stuck

    def random_actions(self, obs: Observation, random: np.random.Generator) -> Any:
        """A uniform, legal, env-ready action for each of a batch of encoded observations."""
        lanes, sizes = len(next(iter(obs.values()))), self.actions.sizes
        scores = random.random((lanes, sum(sizes))) + (self.mask(obs) if self.obs.masks else 0)
        action = self.actions.zeros(lanes)
        for column, part in enumerate(np.split(scores, np.cumsum(sizes, dtype=int), axis=1)[:-1]):
            action.discrete[:, column] = part.argmax(1)
        action.continuous[:] = random.uniform(-1, 1, action.continuous.shape)
        return self.actions.decode(action)

    def to_json(self) -> dict[str, Any]:
        return {
            "observation_space": space_to_json(self.obs.space),
            "action_space": space_to_json(self.actions.space),
            "stack": self.stack,
            "action_range": self.action_range and list(self.action_range),
            "image_layouts": {name: image.layout for name, image in self.images.items()},
            "overlay": list(self.overlay),
            "origin": self.origin,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        spaces = [space_from_json(data[name]) for name in ("observation_space", "action_space")]
        facts = data.get("image_layouts"), data.get("overlay", (0, 0)), data.get("origin")
        return cls(spaces[0], spaces[1], data["stack"], data["action_range"], *facts)

    def with_actions(self, space: Space) -> Self:
        return self.from_json(self.to_json() | {"action_space": space_to_json(space)})

    def require_fit(self, observation_space: Space, action_space: Space) -> None:
        """Refuse an environment on which a policy for this task would mean something else.

        A log may show only a part of the actions that there are.
        """
        found = Observations(observation_space)
        same_fields = set(found.fields) == set(self.obs.fields) and found.starts == self.obs.starts
        same_actions = space_to_json(action_space) == space_to_json(self.actions.space) or (
            self.origin == FROM_LOG and lies_within(self.actions.space, action_space)
        )
        if not (same_fields and same_actions):
            spaces = (self.obs.space, self.actions.space, observation_space, action_space)
            mine, my_actions, its, its_actions = (" ".join(str(s).split()) for s in spaces)
            raise SettingError(
                f"The policy maps {mine} to {my_actions}, but the environment has {its} and "
                f"{its_actions}. Use an environment with the spaces that it was trained on."
            )
