"""The flow-based intrinsic curiosity module (Yang et al. 2020), with its frames stacked."""

from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from canter.addons.bonus import Bonus, Steps
from canter.core.agent import Addon
from canter.core.errors import SettingError
from canter.core.observations import Observation
from canter.core.settings import Count, Weight
from canter.core.spec import Spec
from canter.core.types import Schedule
from canter.nets.features import Sight
from canter.nets.pictures import UNet, warp

REACH = 5.0  # pixels of flow for an output of 1


class Flow(eqx.Module):
    network: UNet
    sight: Sight = eqx.field(static=True)

    def grey(self, obs: Observation) -> Array:
        """The newest frame of the first image."""
        name = self.sight.images[0]
        colours = self.sight.spec.images[name].colours
        return self.sight.frames(obs)[name][..., -colours:].mean(-1, keepdims=True)


class FICM(Bonus):
    """Pays for the error in rebuilding each frame from its neighbour by optical flow.

    It uses no actions, and learns at a rate of its own.
    """

    whitens: ClassVar[bool] = False  # the mean picture would not move with the scene

    epochs: Count = 2
    entropy_weight: Weight = 0.15  # some motion is always hard to follow, and would hold a policy

    def check(self, spec: Spec, schedule: Schedule, addons: tuple[Addon, ...]) -> None:
        super().check(spec, schedule, addons)
        if len(images := self.sight(spec).images) != 1:
            raise SettingError(
                f"ficm needs one image, and sees {len(images)}. "
                + ("Choose it with ficm.keys." if images else "For numbers, use rnd or forward.")
            )

    def model(self, sight: Sight, key: Array) -> Flow:
        rows, columns, _ = sight.spec.images[sight.images[0]].size
        return Flow(UNet((rows, columns, 2), 0, 2, key), sight)

    def surprise(self, model: Flow, kept: Any, steps: Steps, key: Array) -> Array:
        now, after = model.grey(steps.obs), model.grey(steps.next_obs)
        source, goal = jnp.concatenate([now, after]), jnp.concatenate([after, now])
        flow, _ = model.network(
            jnp.concatenate([source, goal], -1) - 0.5, jnp.zeros((len(goal), 0))
        )
        error = 255 * (warp(source, REACH * flow) - goal)
        return ((error**2 + 1e-6) ** 0.45).mean((1, 2, 3)).reshape(2, -1).sum(0)
