"""What a method and an add-on must provide. Both are pure functions over arrays."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, Protocol, runtime_checkable

import equinox as eqx
from gymnasium import Space
from jax import Array

from canter.core.actions import Action
from canter.core.curves import Clock, Curve
from canter.core.errors import SettingError
from canter.core.infos import Notes
from canter.core.observations import Observation
from canter.core.settings import FIXED, Natural, Settings, Share
from canter.core.spec import Spec
from canter.core.types import Judge, Metrics, Schedule, Trajectory


class Distribution(Protocol):
    """An export also uses `with_noise`, `probabilities` and `probability_of`, if they are there."""

    def mode(self) -> Action: ...

    def sample(self, key: Array) -> Action: ...

    def averaged(self) -> Distribution:
        """The mean over the first axis. Only add-ons with several `views` need it."""


class Model(eqx.Module):
    """The networks that a policy is made of. Inputs are batches, and memory is [batch, size]."""

    @abstractmethod
    def __call__(self, obs: Observation, memory: Array) -> tuple[Distribution, Array]:
        """How to act on `obs`, and the memory after it."""

    def value(self, obs: Observation, memory: Array) -> Array:
        raise SettingError("This policy has no critic, so it has no value.")

    @property
    def memory_size(self) -> int:
        """By default, the total of the networks that are fields of this model."""
        return sum(getattr(part, "memory_size", 0) for part in vars(self).values())

    @property
    def critic_fields(self) -> tuple[str, ...]:
        """The fields of an observation that acting does not need."""
        return ()


class Agent(Settings):
    """A method: its settings, and how it acts and learns."""

    usual_envs: ClassVar[int] = 1  # how many to run, of a kind that is free to copy
    search_space: ClassVar[dict[str, Any]] = {}  # what `tune` tries, unless it is told
    offline: ClassVar[bool] = False  # whether it is made for logs, and plays only when asked to
    improves: ClassVar[bool] = True  # whether it learns from rewards
    natural: ClassVar[bool] = False  # whether its policy's steps are sized by their effect on it
    has_policy: ClassVar[bool] = True  # a model of the world has none, and plays at random

    gamma: Share = 0.99
    action_range: Annotated[tuple[float, float] | None, FIXED] = None  # for unbounded actions
    image_layout: Annotated[Literal[None, "hwc", "chw"], FIXED] = None  # if a shape does not tell
    log_norms: bool = False  # of each layer's weights and gradient

    @property
    def own_addons(self) -> tuple[str, ...]:
        """Add-ons that come with these settings, as they are written after --with."""
        return ()

    def spec(self, observation_space: Space, action_space: Space, **facts: Any) -> Spec:
        """A task as these settings read it."""
        reading: Any = {"action_range": self.action_range, "image_layout": self.image_layout}
        return Spec(observation_space, action_space, **reading, **facts)

    def check(self, spec: Spec) -> None:
        """Raise SettingError if these settings cannot train on this task."""

    def gauges(self, clock: Clock) -> Metrics:
        """Values to log as they stand now. By default, every setting that follows a curve."""
        return {
            name: value(clock) for name, value in vars(self).items() if isinstance(value, Curve)
        }

    def schedule(self, lanes: int) -> Schedule:
        """When to learn, given the number of environments."""
        raise NotImplementedError

    def model(self, spec: Spec, key: Array) -> Model:
        """New networks."""
        raise NotImplementedError

    def init(self, model: Any) -> Any:
        """All else that learning needs, such as the optimiser's state and target networks."""
        raise NotImplementedError

    def start(self, model: Any, lanes: int, key: Array) -> Any:
        """In place of `init`, for a state that is random or has a part for each environment."""
        return self.init(model)

    def explorer(self, model: Any, state: Any) -> Any:
        """What `act` is given as its model. It may hold arrays of the state, but compute none."""
        return model

    def noise_size(self, spec: Spec) -> int:
        """Further columns of memory, after the model's, that `act` alone reads and writes."""
        return 0

    def restarts(self, state: Any) -> Array | None:
        """Whether the episodes under way are of no more use, so that runners should cut them.

        If a method answers, only each environment's first episode after that is scored.
        """
        return None

    def priority_exponents(self, clock: Clock) -> tuple[Any, Any]:
        """For a prioritised schedule: that of the priorities, and that of importance weights."""
        return 0.6, 0.4

    def act(
        self, model: Any, obs: Observation, memory: Array, key: Array, clock: Clock
    ) -> tuple[Action, Array, dict[str, Array]]:
        """Explore: the action, the next memory, and extras to keep in the trajectory."""
        distribution, memory = model(obs, memory)
        return distribution.sample(key), memory, {}

    def update(
        self, model: Any, state: Any, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[Any, Any, Metrics]:
        """Learn from a batch: the new model, the new state, and metrics, whose means are logged."""
        raise NotImplementedError


@runtime_checkable
class Evolving(Protocol):
    """A method that learns from whole episodes, one in each lane, which together are a wave.

    Its `update` is `played` and then `advance`. Apart, they let each actor keep a copy of the
    state, play its `own` lanes, and send nothing but their totals.
    """

    def played(self, state: Any, batch: Trajectory) -> tuple[Any, Array, Array]:
        """The state after a rollout, whether its wave is over, and each lane's totals."""

    def advance(
        self, model: Any, state: Any, over: Array, totals: Array, own: Array, clock: Clock
    ) -> tuple[Any, Any, Metrics]:
        """If the wave is over, learn from the totals of all lanes, and begin the next."""

    def dealt(self, model: Any, state: Any, own: Array, lanes: int) -> Any:
        """The state with its wave begun afresh, for some of all `lanes`."""


class History(Protocol):
    """The replay around a sampled batch."""

    judge: Judge  # the environment's, for add-ons that say `needs_goals`

    def later(self, key: Array) -> Trajectory:
        """For each window, a random step from its start to its episode's end, [lane, ...]."""


class Addon(Settings):
    """Wraps any method. Its statistics are saved with the policy; its carry is for training."""

    needs_goals: ClassVar[bool] = False

    warmup: Natural = 0  # steps in which only the statistics learn

    @property
    def records(self) -> bool:
        return type(self).record is not Addon.record

    @property
    def learns(self) -> bool:
        return type(self).update is not Addon.update

    @property
    def needs_play(self) -> bool:
        """Whether it changes steps on their way into or out of a replay, which a log bypasses."""
        return self.records or bool(self.needs_info) or type(self).resample is not Addon.resample

    def check(self, spec: Spec, schedule: Schedule, addons: tuple[Addon, ...]) -> None:
        """Raise SettingError if it cannot work on this task, or with this method or add-ons."""

    def check_agent(self, agent: Agent, schedule: Schedule) -> None:
        """Raise SettingError if it cannot work with this kind of method."""

    @property
    def needs_info(self) -> Notes:
        """What it needs from each step's `info`. That comes in a trajectory's extras."""
        return ()

    def seen_spec(self, spec: Spec) -> Spec:
        """The task as the method is to take it, if `see` changes the shape of observations."""
        return spec

    def init(self, spec: Spec, lanes: int) -> tuple[Any, Any]:
        """The first statistics and carry."""
        return (), ()

    def first_carry(self, spec: Spec, lanes: int, key: Array) -> Any:
        """In place of the carry of `init`, for one that is random, such as networks of its own."""
        return self.init(spec, lanes)[1]

    def gauges(self, model: Model, carry: Any, clock: Clock) -> Metrics:
        """Values to log as they stand now."""
        return {}

    @property
    def views(self) -> int:
        """How many views of an observation a trained policy averages its actions over."""
        return 0

    def wrap(self, model: Model, spec: Spec) -> Model:
        """Change the method's new networks."""
        return model

    def see(self, stats: Any, obs: Observation) -> Observation:
        """Change what the method sees, in acting and in learning."""
        return obs

    def record(self, carry: Any, rollout: Trajectory) -> tuple[Any, Trajectory]:
        """Change new experience, in order, before it is stored or learned from."""
        return carry, rollout

    def resample(self, batch: Trajectory, history: History, key: Array) -> Trajectory:
        """Change a raw batch from the replay, with the help of the steps around it."""
        return batch

    def relabel(self, stats: Any, batch: Trajectory) -> Trajectory:
        """Change a batch, such as its rewards, just before the method learns from it."""
        return batch

    def learn_from(
        self, carry: Any, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[Any, Array, Metrics]:
        """Learn from the batch that the method is about to: the next carry, the rewards that the
        method is to have, and metrics. Observations are raw, and rewards have been relabelled.
        """
        return carry, batch.reward, {}

    def raw_value(self, stats: Any, value: Array) -> Array:
        """Bring a value of relabelled rewards back to the environment's units."""
        return value

    def update(self, stats: Any, carry: Any, rollout: Trajectory, agent: Agent) -> tuple[Any, Any]:
        """Learn from new, raw experience. This comes after the method's own update."""
        return stats, carry
