"""Trust region policy optimisation (Schulman et al. 2015)."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.scipy.sparse.linalg import cg

from canter.agents.actor_critic import ActorCritic
from canter.agents.policy_gradient import CriticAgent, State, log_prob_of
from canter.core.curves import Clock
from canter.core.errors import SettingError
from canter.core.noise import without_noise
from canter.core.settings import FIXED, Count, Positive, Scheduled, Share
from canter.core.spec import Spec
from canter.core.types import Metrics, Trajectory
from canter.ops.gradient import Optimizer, trained
from canter.ops.minibatches import descend_in_minibatches, minibatch_indices
from canter.ops.pooling import pooled
from canter.ops.statistics import Moments


class TRPO(CriticAgent):
    """On-policy, for any action space. Each step is as long as a limit on the KL allows.

    The optimiser's settings are the critic's alone.
    """

    natural: ClassVar[bool] = True
    search_space: ClassVar[dict[str, Any]] = {
        "learning_rate": "log(1e-4, 1e-2)",
        "gamma": "near_one(0.9, 0.999)",
        "gae_lambda": "near_one(0.7, 0.99)",
        "max_kl": "log(0.002, 0.05)",
    }

    max_kl: Scheduled = 0.01
    cg_steps: Count = 10
    damping: Positive = 0.1
    backtracks: Count = 10  # lengths that the line search tries
    shrink: Share = 0.8  # from each of them to the next
    gae_lambda: Share = 0.95
    epochs: Count = 5
    minibatches: Count = 8
    learning_rate: Scheduled = 1e-3
    share_encoder: Annotated[bool | None, FIXED] = False

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if self.share_encoder is not False or self.batch_norm:
            raise SettingError(
                "With share_encoder or batch_norm, the policy would move outside TRPO's trust "
                "region. Leave them out, or use PPO."
            )

    def init(self, model: ActorCritic) -> State:
        return State(self.descent.init(model.critic), Moments.empty())

    def update(
        self, model: ActorCritic, state: State, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[ActorCritic, State, Metrics]:
        data, targets, unit = self.estimates(model, state.targets, batch, self.gae_lambda, True)
        batch, advantage, target = data

        def actor_loss(actor: ActorCritic) -> tuple[Array, Metrics]:
            policy = actor.along(batch)
            ratio = jnp.exp(log_prob_of(policy, batch) - batch.extras["log_prob"])
            entropy = policy.entropy().mean()
            bonus = clock.read(self.entropy_weight) * entropy
            return -jnp.mean(ratio * advantage) - bonus, {"entropy": entropy}

        def critic_loss(critic: Any, minibatch: tuple[Trajectory, Array]) -> tuple[Array, Metrics]:
            steps, target = minibatch
            _, value, _ = replace(model, critic=critic).judge(
                steps.obs, steps.memory[0], steps.first
            )
            loss = jnp.mean((value - target) ** 2)
            return loss, {"value_loss": loss}

        actor = replace(model, critic=None)
        plain = Optimizer("sgd", 1.0, log_norms=self.log_norms)
        natural = partial(self.natural_step, actor, actor_loss, batch, clock.read(self.max_kl))
        actor, _, metrics = plain.step(actor_loss, actor, plain.init(actor), clock, "", natural)

        start = model.with_values_times(1 / unit).critic, state.optimizer
        indices = minibatch_indices(key, target.shape[1], self.epochs, self.minibatches)
        critic, optimizer, fit = descend_in_minibatches(
            self.descent, critic_loss, start, (batch, target), indices, clock, "critic"
        )
        model = replace(actor, critic=critic).with_values_times(unit)
        return model, State(optimizer, targets), metrics | fit

    def natural_step(
        self, actor: ActorCritic, loss: Any, batch: Trajectory, max_kl: Array, gradient: Any
    ) -> tuple[Any, Metrics]:
        """The step to subtract, or zeros if none both gains and keeps the limit."""
        weights, unravel = ravel_pytree(trained(actor))
        slope, old = ravel_pytree(gradient)[0], actor.along(batch)

        def moved(weights: Array) -> ActorCritic:
            return eqx.combine(unravel(weights), actor)

        def outputs(weights: Array) -> dict[str, Array]:
            policy = moved(weights).along(batch._replace(obs=without_noise(batch.obs)))
            return {"logits": policy.logits, "mean": policy.mean, "log_std": policy.log_std}

        # The Fisher matrix is J'HJ, with J the network's Jacobian and H the KL's Hessian in the
        # outputs. Both are linearised once, so a product takes no forward pass (appendix C.1).
        here, forward = jax.linearize(outputs, weights)
        kl_slope = jax.grad(lambda there: replace(old, **here).kl(replace(old, **there)).mean())
        bend, backward = jax.linearize(kl_slope, here)[1], jax.linear_transpose(forward, weights)

        def fisher(vector: Array) -> Array:
            return pooled(backward(bend(forward(vector)))[0]) + self.damping * vector

        direction, _ = cg(fisher, slope, maxiter=self.cg_steps)
        full = direction * jnp.sqrt(2 * max_kl / (direction @ slope + 1e-20))
        before, _ = loss(actor)

        def attempt(search: Any) -> tuple[Array, Array, Array]:
            candidate = moved(weights - self.shrink ** search[0] * full)
            kl, gain = old.kl(candidate.along(batch)).mean(), before - loss(candidate)[0]
            return search[0] + 1, *pooled((kl, gain))

        def good(search: tuple[Array, ...]) -> Array:
            return (search[1] <= max_kl) & (search[2] > 0)

        tries, kl, gain = search = jax.lax.while_loop(
            lambda search: ~good(search) & (search[0] < self.backtracks),
            attempt,
            (jnp.zeros(()),) * 3,
        )
        metrics = {"kl": kl, "gain": gain, "step_share": self.shrink ** (tries - 1)}
        step = metrics["step_share"] * full
        step, metrics = jax.tree.map(lambda x: jnp.where(good(search), x, 0), (step, metrics))
        return unravel(step), metrics
