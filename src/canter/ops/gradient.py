"""The gradient step that every method takes."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from canter.core.curves import Clock, Curve
from canter.core.errors import unknown
from canter.core.types import Metrics

Rule: TypeAlias = str | optax.GradientTransformation | Callable[..., optax.GradientTransformation]
ELEMENTWISE = ("adam", "adamw", "sgd", "momentum")
FLAT_WEIGHTS = 2**15  # part of the checkpoint format: it decides the layout of an optimiser's state


@dataclass(frozen=True)
class Optimizer:
    """An update rule with its learning rate and clipping.

    `rule` is the name of an optax optimiser, a function from a learning rate to one, or a
    finished one that has its own rate.
    """

    rule: Rule
    learning_rate: float | Curve
    max_grad_norm: float | None = None
    max_grad_value: float | None = None
    weight_decay: float | None = None
    momentum: float = 0.9

    def init(self, model: Any) -> Any:
        weights = eqx.filter(model, eqx.is_inexact_array)
        return self._transform(0.0, weights).init(weights)

    def step(
        self, loss: Callable[[Any], tuple[Array, Metrics]], model: Any, state: Any, clock: Clock
    ) -> tuple[Any, Any, Metrics]:
        """Move `model` down the gradient of `loss(model)`, which also returns metrics."""
        gradient, metrics = eqx.filter_grad(loss, has_aux=True)(model)
        weights = eqx.filter(model, eqx.is_inexact_array)
        transform = self._transform(clock.read(self.learning_rate), weights)
        updates, state = transform.update(gradient, state, weights)
        return eqx.apply_updates(model, updates), state, metrics

    def _transform(self, rate: Array | float, weights: Any) -> optax.GradientTransformation:
        skip = optax.identity()
        # AdamW decays weights by itself. For the others, decay is an L2 term in the gradient.
        decay = None if self.rule == "adamw" else self.weight_decay
        chain = optax.chain(
            skip if self.max_grad_value is None else optax.clip(self.max_grad_value),
            skip if self.max_grad_norm is None else _clip_by_norm(self.max_grad_norm),
            skip if decay is None else optax.add_decayed_weights(decay),
            self._rule(rate),
        )
        # On one flat vector there are far fewer kernels to compile and launch, but two more copies.
        small = optax.tree.size(weights) <= FLAT_WEIGHTS
        return optax.flatten(chain) if small and self.rule in ELEMENTWISE else chain

    def _rule(self, rate: Array | float) -> optax.GradientTransformation:
        if isinstance(self.rule, optax.GradientTransformation):
            return self.rule
        if callable(self.rule):
            return self.rule(rate)
        if self.rule == "adamw":
            decay = 0.01 if self.weight_decay is None else self.weight_decay
            return optax.adamw(rate, weight_decay=decay)
        if self.rule == "momentum":
            return optax.sgd(rate, self.momentum)
        if self.rule not in ELEMENTWISE and not _is_optimizer(self.rule):
            raise unknown("optimizer", self.rule, ["momentum", *filter(_is_optimizer, dir(optax))])
        return getattr(optax, self.rule)(rate)


def _is_optimizer(name: str) -> bool:
    maker = getattr(optax, name, None)
    if not inspect.isfunction(maker) or name.startswith("scale_by") or name == "lbfgs":
        return False
    return list(inspect.signature(maker).parameters)[:1] == ["learning_rate"]


def _clip_by_norm(limit: float) -> optax.GradientTransformation:
    """As optax's, with one division in place of one for each weight."""

    def clip(gradient: Any, _: Any) -> Any:
        scale = limit / jnp.maximum(optax.tree.norm(gradient), limit)
        return jax.tree.map(lambda leaf: leaf * scale, gradient)

    return optax.stateless(clip)


def blend(target: Any, source: Any, share: Array | float) -> Any:
    """Move a target network `share` of the way to `source` (Polyak averaging)."""

    def mix(old: Array, new: Array) -> Array:
        return (1 - share) * old + share * new if eqx.is_inexact_array(old) else new

    return jax.tree.map(mix, target, source)
