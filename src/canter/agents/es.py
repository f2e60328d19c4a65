"""Evolution strategies (Salimans et al. 2017)."""

from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from canter.agents.neural import NeuralAgent
from canter.agents.population import Noise, Population
from canter.core.curves import Clock, Linear
from canter.core.errors import SettingError
from canter.core.settings import FIXED, Count, Scheduled
from canter.core.spec import Spec
from canter.core.types import Metrics
from canter.nets.layers import Activation
from canter.ops.statistics import centred_ranks


class Search(NamedTuple):
    centre: Array
    optimizer: Any


class ES(NeuralAgent, Population):
    """Follows the returns of noisy copies of the weights. For any action space and any reward."""

    search_space: ClassVar[dict[str, Any]] = {
        "learning_rate": "log(1e-3, 0.1)",
        "noise_std": "log(0.01, 0.5)",
    }

    noise_std: Scheduled = Linear(0.1, 0.02, until=10_000_000)
    learning_rate: Scheduled = 0.02
    hidden: Annotated[tuple[Count, ...], FIXED] = (32, 32)
    activation: Annotated[Activation, FIXED] = "tanh"

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if self.population % 2:
            raise SettingError(
                f"ES plays mirrored pairs, so population={self.population} must be even."
            )

    def begin(self, weights: Array) -> Search:
        return Search(weights, self.descent.init(weights))

    def ask(self, search: Search, member: Array, noise: Noise) -> Array:
        return search.centre + (1 - 2 * (member % 2)) * noise(member // 2)

    def tell(
        self, search: Search, fitness: Array, noise: Noise, clock: Clock
    ) -> tuple[Array, Search, Metrics]:
        plus, minus = centred_ranks(fitness).reshape(-1, 2).T
        ascent = (plus - minus) @ jax.vmap(noise)(jnp.arange(len(plus))) / len(fitness)
        centre, optimizer, _ = self.descent.step(lambda x: (-x @ ascent, {}), *search, clock)
        return centre, Search(centre, optimizer), {}
