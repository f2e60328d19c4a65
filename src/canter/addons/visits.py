"""A count of the different states that training has visited."""

from typing import Annotated, Any

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from canter.core.agent import Addon, Agent, Evolving, Model
from canter.core.curves import Clock
from canter.core.errors import SettingError
from canter.core.hashing import bits_of, mix
from canter.core.infos import Notes
from canter.core.observations import Field, Observation
from canter.core.settings import FIXED, Positive
from canter.core.spec import Spec
from canter.core.types import INFO, Metrics, Schedule, Trajectory
from canter.nets.features import fields_under
from canter.ops.pooling import learners, pooled

SLOTS = 2**18


class Census(eqx.Module):
    """A hash table of stamps. They fall with time, so a slot keeps that of its first visit."""

    fields: tuple[Field, ...] = eqx.field(static=True)  # those that are counted
    stamps: Array
    stamp: Array
    filled: Array

    @classmethod
    def empty(cls, fields: tuple[Field, ...]) -> Census:
        return cls(fields, jnp.zeros(SLOTS, jnp.uint32), jnp.uint32(2**32 - 1), jnp.int32(0))

    def add(self, hashes: Array) -> Census:
        slots, room = hashes % SLOTS, self.stamp > len(hashes)
        stamp = jnp.where(room, self.stamp - jnp.arange(len(hashes), dtype=jnp.uint32), 0)
        stamps = self.stamps.at[slots].max(stamp)
        filled = self.filled + room * (stamps[slots] == stamp).sum(dtype=jnp.int32)
        if learners() > 1:
            filled = (pooled(1.0 * (stamps > 0)) > 0).sum(dtype=jnp.int32)
        return Census(self.fields, stamps, jnp.where(room, stamp[-1] - 1, 0), filled)

    @property
    def distinct(self) -> Array:
        """With the hashes that shared a slot made up for (Whang et al. 1990)."""
        return jnp.round(-SLOTS * jnp.log1p(-jnp.minimum(self.filled, SLOTS - 1) / SLOTS))


class Visits(Addon):
    """Logs `visited`: how many different observations, or values of some key, there have been."""

    count_keys: Annotated[tuple[str, ...], FIXED] = ()  # by default, all
    count_step: Annotated[Positive, FIXED] = 0.1  # numbers count to the nearest multiple of this
    count_info: Annotated[str | None, FIXED] = None  # a key of info to count instead

    @property
    def needs_play(self) -> bool:
        return True

    @property
    def needs_info(self) -> Notes:
        return ((self.count_info, 1),) if self.count_info else ()

    def check_agent(self, agent: Agent, schedule: Schedule) -> None:
        if schedule.sends_gradients or isinstance(agent, Evolving):
            raise SettingError(
                f"{type(self).__name__} learns from all steps in one place, and "
                f"{type(agent).__name__} keeps them apart. Use PPO, A2C or a replay method."
            )

    def first_carry(self, spec: Spec, lanes: int, key: Array) -> Any:
        noted = tuple(Field(INFO + key, "number", (size,)) for key, size in self.needs_info)
        return {"census": Census.empty(noted or fields_under(spec, self.count_keys))}

    def update(self, stats: Any, carry: Any, rollout: Trajectory, agent: Agent) -> tuple[Any, Any]:
        hashes = self.hashes(
            carry["census"].fields, rollout.next_obs | rollout.extras, rollout.reward.size
        )
        return stats, carry | {"census": carry["census"].add(hashes)}

    def gauges(self, model: Model, carry: Any, clock: Clock) -> Metrics:
        return {"visited": carry["census"].distinct}

    def hashes(self, fields: tuple[Field, ...], obs: Observation, rows: int) -> Array:
        sums = []
        for field in fields:
            x = obs[field.name].reshape(rows, -1)
            x = jnp.round(x / self.count_step).astype(jnp.int32) if field.kind == "number" else x
            odd = bits_of(jnp.uint32(0), x.shape[1]) | 1
            sums.append((x.astype(jnp.uint32) * odd).sum(1, dtype=jnp.uint32))
        return mix(*sums)
