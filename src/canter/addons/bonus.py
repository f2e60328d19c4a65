"""What exploration bonuses share: features, scaling, a critic of their own, and training."""

import math
from typing import Annotated, Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from canter.addons.visits import Visits
from canter.core.actions import Action
from canter.core.agent import Model
from canter.core.curves import Clock, Piecewise
from canter.core.errors import SettingError
from canter.core.observations import Observation
from canter.core.settings import FIXED, Count, Positive, Scheduled, Share, Weight
from canter.core.spec import Spec
from canter.core.trees import rows_of
from canter.core.types import Metrics, Trajectory
from canter.nets.features import RandomFeatures, Sight, Whitening, action_vector, fields_under
from canter.nets.layers import MLP
from canter.nets.towers import Architecture, Design
from canter.ops.gradient import Optimizer
from canter.ops.minibatches import minibatch_indices
from canter.ops.pooling import pooled
from canter.ops.returns import gae, running_sum
from canter.ops.statistics import Moments

LEAST_MINIBATCH = 256
SCALE_MEMORY = 8192  # steps; errors fall a thousandfold, and an older scale would mute them
LONGEST_SUM = 512
CRITIC_LAMBDA = 0.95
# A scaled bonus never dies away, and would go on drawing the last policy off its best path.
FADING = Piecewise((0.6, 0.85), (0.1, 0.0))


class Steps(NamedTuple):
    """A flat batch. Observations are whitened, and codes are their fixed random features."""

    obs: Observation
    next_obs: Observation
    code: Array
    next_code: Array
    action: Action
    action_vector: Array


class Curiosity(eqx.Module):
    sight: Sight = eqx.field(static=True)
    whitening: Whitening
    features: RandomFeatures
    networks: tuple[Any, MLP]  # the model and the critic
    optimizer: Any
    kept: Any  # whatever else the bonus remembers
    sums: Moments
    start: Array  # the code of the last observation that began an episode


def least_log_prob(spec: Spec) -> float:
    """A Gaussian can widen for ever, so it is paid for no more than a uniform draw would be."""
    sizes, dimensions = spec.actions.sizes, spec.actions.dimensions
    return -math.log(math.prod(sizes) * 2**dimensions) if dimensions else -math.inf


class Bonus(Visits):
    """Pays for surprise. A subclass gives its `model`, `surprise` and `loss`.

    The method is given the error of this add-on's own critic, `bonus + gamma * V(next) - V(now)`.
    Those sum to the bonus's advantage under its own discount and its own view of episodes, so any
    method has two value heads with no change, and its own critic keeps to the true reward.
    """

    whitens: ClassVar[bool] = True  # whether its model is given whitened observations

    intrinsic_weight: Scheduled = FADING
    extrinsic_weight: Weight = 1.0
    entropy_weight: Weight = 0.06  # of unlikely actions, for methods that record their probability
    gamma: Share = 0.99  # of the bonus alone
    episodic: bool = False  # whether the end of an episode ends its bonuses too
    value_head: bool = True  # otherwise the bonus is simply added to the reward

    keys: Annotated[tuple[str, ...], FIXED] = ()  # of the observation to look at; by default, all
    encoder: Annotated[Architecture, FIXED] = "patch"
    size: Annotated[Count, FIXED] = 64  # of features
    sharpness: Annotated[Positive, FIXED] = 4.0  # of random ones
    width: Annotated[Count, FIXED] = 128
    learning_rate: Scheduled = 1e-3
    epochs: Count = 1
    minibatches: Count = 8  # at most

    def model(self, sight: Sight, key: Array) -> Any:
        raise NotImplementedError

    def surprise(self, model: Any, kept: Any, steps: Steps, key: Array) -> Array:
        """Of each step, in any unit."""
        raise NotImplementedError

    def loss(self, model: Any, kept: Any, steps: Steps, key: Array) -> Array:
        return self.surprise(model, kept, steps, key).mean()

    def first_kept(self) -> Any:
        return ()

    def keep(self, kept: Any, steps: Steps, key: Array) -> Any:
        return kept

    def sight(self, spec: Spec) -> Sight:
        return Sight(spec, fields_under(spec, self.keys), Design(self.encoder))

    def first_carry(self, spec: Spec, lanes: int, key: Array) -> Any:
        sight, keys = self.sight(spec), jax.random.split(key, 3)
        features = RandomFeatures(sight, self.size, self.sharpness, keys[0])
        networks = self.model(sight, keys[1]), MLP([self.size, 64, 1], "relu", 0.01, keys[2])
        rest = self.descent.init(networks), self.first_kept(), Moments.empty(), jnp.zeros(self.size)
        own = Curiosity(sight, Whitening.of(sight.fields), features, networks, *rest)
        return super().first_carry(spec, lanes, key) | {"curiosity": own}

    @property
    def weight(self) -> Scheduled:
        """With no true reward there is nothing to fade into."""
        alone = self.intrinsic_weight == FADING and not self.extrinsic_weight
        return FADING.values[0] if alone else self.intrinsic_weight

    @property
    def descent(self) -> Optimizer:
        return Optimizer("adam", self.learning_rate)

    def learn_from(
        self, carry: Any, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[Any, Array, Metrics]:
        own, keys = carry["curiosity"], jax.random.split(key, 3)
        obs, next_obs, action, first = jax.tree.map(
            lambda x: jax.lax.collapse(x, 0, 2),
            (batch.obs, batch.next_obs, batch.action, batch.first),
        )
        whiten = own.whitening.add(obs)
        codes = own.features(whiten(obs)), own.features(whiten(next_obs))
        raw = Steps(obs, next_obs, *codes, action, action_vector(own.sight.spec, action))

        def seen(steps: Steps) -> Steps:
            white = steps._replace(obs=whiten(steps.obs), next_obs=whiten(steps.next_obs))
            return white if self.whitens else steps

        (model, critic), kept = own.networks, self.keep(own.kept, seen(raw), keys[0])
        surprise = self.surprise(model, kept, seen(raw), keys[1]).reshape(batch.reward.shape)
        sums, bonus = self.scaled(own.sums, surprise)
        start = jnp.where(first.any(), raw.code[first.argmax()], own.start)
        paid, target = self.judged(critic, raw, start, batch._replace(reward=bonus))

        def loss(networks: tuple[Any, MLP], rows: Any, key: Array) -> tuple[Array, Metrics]:
            steps, wanted = rows
            fit = self.loss(networks[0], kept, seen(steps), key)
            return fit + jnp.mean((networks[1](steps.code)[:, 0] - wanted) ** 2), {"loss": fit}

        networks, optimizer, metrics = self.fitted(own, loss, (raw, target.ravel()), keys[2], clock)
        own = Curiosity(own.sight, whiten, own.features, networks, optimizer, kept, sums, start)
        if "log_prob" in batch.extras:  # a policy that is certain finds nothing new to be paid for
            log_prob = jnp.maximum(batch.extras["log_prob"], least_log_prob(own.sight.spec))
            paid -= self.entropy_weight * (log_prob - pooled(log_prob.mean()))
        reward = self.extrinsic_weight * batch.reward + clock.read(self.weight) * paid
        name = type(self).__name__.lower()
        logged = {f"{name}_surprise": surprise, f"{name}_loss": metrics["loss"]}
        return carry | {"curiosity": own}, reward, logged

    def scaled(self, sums: Moments, surprise: Array) -> tuple[Moments, Array]:
        """Over the running deviation of its discounted sum, which runs through the lanes in turn.

        If episodes never end, a constant changes nothing but the size of values, so it is centred.
        """
        surprise = surprise if self.episodic else surprise - pooled(surprise.mean())
        length = min(surprise.size, LONGEST_SUM)
        stream = surprise.T.ravel()[: surprise.size // length * length].reshape(-1, length).T
        found = running_sum(0 * stream[0], stream, jnp.zeros(stream.shape, bool), self.gamma)
        sums = sums._replace(count=jnp.minimum(sums.count, SCALE_MEMORY)).add(found)
        return sums, surprise * jax.lax.rsqrt(sums.variance + 1e-20)

    def judged(
        self, critic: MLP, steps: Steps, start: Array, batch: Trajectory
    ) -> tuple[Array, Array]:
        """From a batch of bonuses, what the method is paid, and the critic's targets."""
        if not self.value_head:
            return batch.reward, jnp.zeros_like(batch.reward)
        value, after = (
            critic(x).reshape(batch.reward.shape) for x in (steps.code, steps.next_code)
        )
        after = jnp.where(batch.terminated, 0.0 if self.episodic else critic(start)[0], after)
        batch = batch._replace(
            terminated=batch.terminated & False, truncated=batch.truncated | batch.terminated
        )
        advantage = gae(batch, value, after, self.gamma, CRITIC_LAMBDA)
        return batch.reward + self.gamma * after - value, value + advantage

    def fitted(
        self, own: Curiosity, loss: Any, rows: Any, key: Array, clock: Clock
    ) -> tuple[Any, Any, Metrics]:
        def step(carry: Any, rows: Any, key: Array) -> tuple[Any, Metrics]:
            *moved, metrics = self.descent.step(
                lambda x: loss(x, rows, key), carry[0], carry[1], clock
            )
            return moved, metrics

        size, carry = len(rows[1]), [own.networks, own.optimizer]
        count = max(min(self.minibatches, size // LEAST_MINIBATCH), 1)
        if count == self.epochs == 1:  # the pass that found the surprise then serves the loss too
            carry, metrics = step(carry, rows, key)
        else:
            indices = minibatch_indices(key, size, self.epochs, count)
            turns = indices, jax.random.split(key, len(indices))
            carry, metrics = jax.lax.scan(
                lambda carry, turn: step(carry, rows_of(rows, turn[0]), turn[1]), carry, turns
            )
        return carry[0], carry[1], metrics

    def gauges(self, model: Model, carry: Any, clock: Clock) -> Metrics:
        weight = {"intrinsic_weight": clock.read(self.weight)}
        return super().gauges(model, carry, clock) | weight

    def raw_value(self, stats: Any, value: Array) -> Array:
        if not self.extrinsic_weight:
            raise SettingError("This policy was trained with no true reward, so it has no value.")
        return value / self.extrinsic_weight
