"""Drawing in proportion to priorities (Schaul et al. 2016), from a tree of their sums.

Each node has 16 children, so a million leaves are five levels deep and a batch descends each
level in one vector operation. Sums are recomputed from their children, so they never drift.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

FAN = 16
VACANT = 1e38  # the smallest of no masses; finite, so that debug_nans passes it
FLOOR = 1e-6  # added to each priority, so that every row can be drawn


class Priorities(NamedTuple):
    """A leaf holds a mass: its priority to the power of the exponent, or 0 if it has no row."""

    sums: list[Array]  # of each level from the leaves up, [parents, FAN]
    least: list[Array]  # the same for the smallest mass above 0, without the leaves
    greatest: Array  # the largest mass ever given

    @classmethod
    def empty(cls, size: int) -> Self:
        parents = [-(-size // FAN)]
        while parents[-1] > 1:
            parents.append(-(-parents[-1] // FAN))
        sums = [jnp.zeros((n, FAN), jnp.float32) for n in parents]
        return cls(sums, [x + VACANT for x in sums[1:]], jnp.zeros((), jnp.float32))

    @property
    def for_new(self) -> Array:
        """The mass of a row that was given no priority."""
        return jnp.where(self.greatest > 0, self.greatest, jnp.float32(1))

    @property
    def total(self) -> Array:
        return self.sums[-1].sum()

    @property
    def smallest(self) -> Array:
        """Of the masses above 0."""
        return (self.least[-1] if self.least else _held(self.sums[0])).min()

    def put(self, leaves: Array, mass: Array) -> Priorities:
        """Set some leaves. Those that are negative are skipped."""
        sums, least, places = list(self.sums), list(self.least), self.sums[0].size
        rows, columns = jnp.divmod(jnp.where(leaves < 0, places, leaves), FAN)
        sums[0] = sums[0].at[rows, columns].set(mass, mode="drop")
        rows = jnp.minimum(rows, len(sums[0]) - 1)
        for level in range(len(least)):
            if len(sums[level]) <= len(rows):  # the whole level is less work than its changed rows
                rows = jnp.arange(len(sums[level]))
            total = sums[level][rows]
            smallest = least[level - 1][rows] if level else _held(total)
            rows, columns = jnp.divmod(rows, FAN)
            sums[level + 1] = sums[level + 1].at[rows, columns].set(total.sum(-1))
            least[level] = least[level].at[rows, columns].set(smallest.min(-1))
        return Priorities(sums, least, self.greatest)

    def update(self, leaves: Array, priority: Array, exponent: Array | float) -> Priorities:
        """Give rows these priorities, or errors of either sign."""
        mass = mass_of(priority, exponent).astype(jnp.float32)
        greatest = jnp.maximum(self.greatest, jnp.where(leaves < 0, 0, mass).max())
        return self.put(leaves, mass)._replace(greatest=greatest)

    def draw(self, uniform: Array, correction: Array | float) -> tuple[Array, Array]:
        """Leaves, and their importance weights over the largest that any leaf could have.

        `uniform` is [levels, batch]. A new number for each level keeps float32 exact at any size.
        """
        node, before = jnp.zeros(uniform.shape[1], jnp.int32), np.tri(FAN, k=-1, dtype=np.float32)
        for level, chance in zip(self.sums[::-1], uniform, strict=True):
            children = level[node]
            starts = jnp.matmul(children, before.T, precision="highest")
            passed = (starts <= (chance * children.sum(-1))[:, None]) & (children > 0)
            node = node * FAN + jnp.where(passed, jnp.arange(FAN), 0).max(-1)
        return node, (self.smallest / self.sums[0][jnp.divmod(node, FAN)]) ** correction


def mass_of(priority: Any, exponent: Array | float) -> Any:
    return (abs(priority) + FLOOR) ** exponent


def _held(mass: Array) -> Array:
    return jnp.where(mass > 0, mass, VACANT)
