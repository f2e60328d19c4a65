"""A trained autoencoder's frozen encoder, in front of any method."""

from typing import Annotated, Any

import jax
import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Tuple

from canter.addons.images import ImageAddon
from canter.core.agent import Addon
from canter.core.errors import SettingError
from canter.core.observations import Observation
from canter.core.settings import FIXED, Count
from canter.core.spaces import Path, dotted
from canter.core.spec import Spec
from canter.core.types import Schedule
from canter.nets.features import Embedding, Sight, image_of
from canter.nets.towers import Architecture
from canter.ops.latents import Latent


class Encoded(Addon):
    """Shows the method a trained VAE's means in place of the image."""

    run: Annotated[str | None, FIXED] = None
    # These three are read from that run.
    encoder: Annotated[Architecture, FIXED] = "patch"
    width: Annotated[Count, FIXED] = 256
    latent: Annotated[Count, FIXED] = 32

    def check(self, spec: Spec, schedule: Schedule, addons: tuple[Addon, ...]) -> None:
        if any(isinstance(addon, ImageAddon) for addon in addons):
            raise SettingError("With encoded, the method sees no image to change. Use one of them.")

    def seen_spec(self, spec: Spec) -> Spec:
        def changed(space: Space, path: Path) -> Space:
            if isinstance(space, Dict):
                return Dict([(key, changed(x, (*path, key))) for key, x in space.spaces.items()])
            if isinstance(space, Tuple):
                return Tuple([changed(x, (*path, place)) for place, x in enumerate(space.spaces)])
            is_image = (dotted(path) or "obs") in spec.images
            return Box(-np.inf, np.inf, (self.latent,)) if is_image else space

        image_of(spec, "encoded")
        return Spec(changed(spec.obs.space, ()), spec.actions.space, spec.stack, spec.action_range)

    def init(self, spec: Spec, lanes: int) -> tuple[Embedding, Any]:
        """Only its shapes count. A new run fills it from `run`."""
        sizes = self.width, 2 * self.latent
        return Embedding(Sight.of_images(spec, self.encoder), sizes, jax.random.key(0)), ()

    def see(self, stats: Embedding, obs: Observation) -> Observation:
        return obs | {stats.encoder.fields[0].name: Latent.of(stats(obs)).mean}
