"""The settings that methods with a replay share."""

from typing import Annotated

from canter.agents.neural import NeuralAgent
from canter.core.settings import FIXED, Count, Natural, Positive
from canter.core.types import Schedule


class ReplayAgent(NeuralAgent):
    buffer_size: Annotated[Count, FIXED] = 1_000_000
    batch_size: Count = 256  # in steps; with memory, they come as sequences
    warmup: Natural = 1000  # steps of random actions before the first update
    updates_per_step: Positive = 1.0
    rollout: Annotated[Count, FIXED] = 1  # steps in each environment between rounds of updates
    n_step: Count = 1
    sequence: Count = 8

    def schedule(self, lanes: int) -> Schedule:
        return Schedule(
            self.rollout,
            self.buffer_size,
            batch=max(self.batch_size // self.span, 1),
            window=self.span + self.n_step - 1,
            updates_per_step=self.updates_per_step,
            warmup=self.warmup,
        )
