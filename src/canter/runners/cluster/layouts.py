"""Which layout a method has on Ray. That follows from its schedule, and never from its name."""

from canter.core.agent import Evolving
from canter.runners.cluster.driver import Driver
from canter.runners.cluster.evolution import Evolution
from canter.runners.cluster.gradients import Gradients
from canter.runners.cluster.replays import Replays
from canter.runners.cluster.rounds import Rounds
from canter.runners.engine import Engine


def layout_of(engine: Engine) -> type[Driver]:
    plan = engine.schedule
    if isinstance(engine.agent, Evolving):
        return Evolution
    if plan.buffer_size is not None and not plan.fresh:
        return Replays
    return Gradients if plan.sends_gradients else Rounds
