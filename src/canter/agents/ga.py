"""A genetic algorithm with elites and mutation, and no crossover (Such et al. 2017)."""

from typing import Annotated, Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from canter.agents.population import Noise, Population
from canter.core.curves import Clock
from canter.core.errors import SettingError
from canter.core.settings import FIXED, Count
from canter.core.spec import Spec
from canter.core.types import Metrics


class Search(NamedTuple):
    elites: Array  # [elite, weight], the best first
    ages: Array  # the generations that each has survived


class GA(Population):
    """Keeps the best weights and mutates them. For any action space and any reward.

    Every member is scored again in every generation, and the policy is the last one's best.
    """

    search_space: ClassVar[dict[str, Any]] = {"noise_std": "log(0.002, 0.3)"}

    elites: Annotated[Count | None, FIXED] = None  # that survive unchanged; by default an eighth
    parents: Count | None = None  # the best of them, whose mutants are the rest; by default half

    @property
    def survivors(self) -> int:
        return self.elites or max(self.population // 8, 1)

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if not (self.parents or 1) <= self.survivors < self.population:
            raise SettingError(
                f"GA needs parents <= elites < population, not {self.parents or 1}, "
                f"{self.survivors} and {self.population}."
            )

    def begin(self, weights: Array) -> Search:
        return Search(jnp.tile(weights, (self.survivors, 1)), jnp.zeros(self.survivors, jnp.int32))

    def ask(self, search: Search, member: Array, noise: Noise) -> Array:
        """The first generation has no elites yet: all but one are mutants of the first weights."""
        kept = member < jnp.maximum((search.ages > 0).sum(), 1)
        parent = (member - self.survivors) % (self.parents or max(self.survivors // 2, 1))
        return search.elites[jnp.where(kept, member, parent)] + ~kept * noise(member)

    def tell(
        self, search: Search, fitness: Array, noise: Noise, clock: Clock
    ) -> tuple[Array, Search, Metrics]:
        ages = jnp.pad(search.ages, (0, self.population - self.survivors))
        best = jnp.lexsort((-ages, -fitness))[: self.survivors]  # among equals, the best proven
        elites = jax.vmap(lambda member: self.ask(search, member, noise))(best)
        return (
            elites[0],
            Search(elites, ages[best] + 1),
            {"age_mean": ages.mean(), "age_best": ages[best[0]]},
        )
