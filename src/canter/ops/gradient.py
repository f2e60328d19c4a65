"""The gradient step that every method takes."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from canter.core.curves import Clock, Curve
from canter.core.errors import unknown
from canter.core.trees import named
from canter.core.types import Metrics
from canter.ops.pooling import pooled

# Settings read their types as they run, and a `type` statement would hide this one.
Rule: TypeAlias = Callable[..., Any] | str | optax.GradientTransformation  # noqa: UP040
ELEMENTWISE = ("adam", "adamw", "sgd", "momentum")
FLAT_WEIGHTS = 2**15  # part of the checkpoint format: it decides the layout of an optimiser's state
NARROW = 20  # Muon leaves matrices with a side shorter than this, such as heads, to Adam
TRACKING_RATE = 0.05


class Tracked(eqx.Module):
    """A running statistic in a model. Its "gradient" is how far it lies from the batch's value.

    Each gradient step moves it towards that value. No optimiser, clipping or decay touches it.
    """

    value: Array


@jax.custom_vjp
def with_loss(x: Array, term: Array) -> Array:
    """`x`. Any loss that is differentiated through it has `term` added."""
    return x


with_loss.defvjp(lambda x, term: (x, term), lambda term, slope: (slope, jnp.ones_like(term)))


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
    epsilon: float = 1e-8
    log_norms: bool = False

    def init(self, model: Any) -> Any:
        weights = trained(model)
        return self._transform(0.0, weights).init(weights)

    def step(
        self,
        loss: Callable[[Any], tuple[Array, Metrics]],
        model: Any,
        state: Any,
        clock: Clock,
        part: str = "",
        direction: Callable[[Any], tuple[Any, Metrics]] | None = None,
    ) -> tuple[Any, Any, Metrics]:
        """Move `model` down the gradient of `loss(model)`, which also returns metrics.

        `part` is its name in the logged norms, if it is not the method's whole model. `direction`
        turns the gradient into another, such as a natural one, and gives further metrics.
        """
        gradient, metrics = eqx.filter_grad(loss, has_aux=True)(model)
        gradient = pooled(gradient)
        if self.log_norms:
            metrics = metrics | layer_norms("gradient", {part: gradient} if part else gradient)
        weights = trained(model)
        transform = self._transform(clock.read(self.learning_rate), weights)
        slope, more = direction(trained(gradient)) if direction else (trained(gradient), {})
        updates, state = transform.update(slope, state, weights)
        updates = jax.tree.map(
            lambda old, new: Tracked(-TRACKING_RATE * old.value) if _is_tracked(old) else new,
            gradient,
            updates,
            is_leaf=_is_tracked,
        )
        return eqx.apply_updates(model, updates), state, metrics | more

    def _transform(self, rate: Array | float, weights: Any) -> optax.GradientTransformation:
        skip = optax.identity()
        # These decay weights by themselves. For the others, decay is an L2 term in the gradient.
        decay = None if self.rule in ("adamw", "muon") else self.weight_decay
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
            return optax.adamw(rate, eps=self.epsilon, weight_decay=decay)
        if self.rule == "adam":
            return optax.adam(rate, eps=self.epsilon)
        if self.rule == "muon":
            return optax.contrib.muon(
                rate,
                beta=self.momentum,
                weight_decay=0.0 if self.weight_decay is None else self.weight_decay,
                muon_weight_dimension_numbers=partial(jax.tree.map, _matrix_axes),
                consistent_rms=0.2,  # steps of Adam's size, so that one rate suits both
            )
        if self.rule == "momentum":
            return optax.sgd(rate, self.momentum)
        if self.rule not in ELEMENTWISE and not _is_optimizer(self.rule):
            known = ["momentum", "muon", *filter(_is_optimizer, dir(optax))]
            raise unknown("optimizer", self.rule, known)
        return getattr(optax, self.rule)(rate)


def layer_norms(kind: str, model: Any) -> Metrics:
    """The Euclidean norm of each layer's weights and biases together."""
    layers: dict[str, list[Array]] = {}
    for name, leaf in named(trained(model)).items():
        layers.setdefault(name.removesuffix(".weight").removesuffix(".bias"), []).append(leaf)
    sized = {name: leaves for name, leaves in layers.items() if optax.tree.size(leaves)}
    return {f"{kind}_norm/{name}": optax.tree.norm(leaves) for name, leaves in sized.items()}


def _is_tracked(part: Any) -> bool:
    return isinstance(part, Tracked)


def trained(model: Any) -> Any:
    """A model's weights, with None in place of all else."""
    return eqx.filter(model, eqx.is_inexact_array, is_leaf=_is_tracked)


def _matrix_axes(weight: Array) -> Any:
    is_hidden = weight.ndim == 2 and min(weight.shape) >= NARROW
    return optax.contrib.MuonDimensionNumbers() if is_hidden else None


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
