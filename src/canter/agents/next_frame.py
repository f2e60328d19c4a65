"""An action-conditioned model of the next frame (Oh et al. 2015; Kaiser et al. 2020)."""

from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from canter.agents.worlds import World, WorldAgent
from canter.core.actions import Action
from canter.core.curves import Clock
from canter.core.errors import SettingError
from canter.core.settings import FIXED, Weight
from canter.core.spec import Spec
from canter.core.types import Metrics, Trajectory
from canter.nets.dynamics import squared_error
from canter.nets.features import Sight, action_size, action_vector, image_of
from canter.nets.layers import MLP
from canter.nets.pictures import WIDTHS, UNet, warp

STARTS = 32  # observations that are kept for imagined episodes to begin from
REACH = 4.0  # pixels of flow for an output of 1


class Prediction(NamedTuple):
    frame: Array  # the newest one
    reward: Array
    end: Array  # the logit of termination


class Predictor(World):
    """It moves the last frame's pixels along a flow, and then adds what is new."""

    network: UNet
    outcome: MLP | None
    starts: Array

    @property
    def channels(self) -> int:
        """Those of one frame in a stack."""
        return image_of(self.sight.spec, "").size[2] // self.sight.spec.stack

    def predict(self, frames: Array, action: Action) -> Prediction:
        outputs, summary = self.network(frames - 0.5, action_vector(self.sight.spec, action))
        moved = warp(frames[..., -self.channels :], REACH * outputs[..., :2])
        outcome = self.outcome(summary) if self.outcome else jnp.zeros((len(frames), 2))
        return Prediction(moved + outputs[..., 2:], *outcome.T)

    def advanced(self, frames: Array, action: Action) -> tuple[Array, Prediction]:
        """The next stack of frames, and the prediction that it came from."""
        found = self.predict(frames, action)
        stack = frames[..., self.channels :], jnp.clip(found.frame, 0, 1)
        return jnp.concatenate(stack, -1), found

    def errors(self, steps: Trajectory) -> dict[str, Array]:
        frames, after = self.frames(steps.obs), self.frames(steps.next_obs)[..., -self.channels :]
        found = self.predict(frames, steps.action)
        return {
            "frame_error": squared_error(jnp.clip(found.frame, 0, 1), after),
            "copy_error": squared_error(frames[..., -self.channels :], after),
        } | ({"reward_error": (found.reward - steps.reward) ** 2} if self.outcome else {})

    def imagined(self, steps: Trajectory) -> tuple[Array, Array]:
        """From the first observation and all of the actions."""

        def step(frames: Array, action: Action) -> tuple[Array, Array]:
            frames, _ = self.advanced(frames, jax.tree.map(lambda x: x[None], action))
            return frames, frames[0]

        made = jax.lax.scan(step, self.frames(steps.obs)[:1], steps.action)[1]
        return self.frames(steps.next_obs), made


class NextFrame(WorldAgent):
    """Predicts the frame that an action leads to, and with `reward_head` its reward and any end."""

    reward_head: Annotated[bool, FIXED] = True
    reward_weight: Weight = 1e-3  # of that head's losses, against the mean squared error of pixels

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if self.encoder != WorldAgent.encoder:
            raise SettingError("NextFrame has a U-Net, and no use for encoder. Leave it out.")

    def model(self, spec: Spec, key: Array) -> Predictor:
        image, keys = image_of(spec, type(self).__name__), jax.random.split(key)
        network = UNet(image.size, action_size(spec), 2 + image.size[2] // spec.stack, keys[0])
        outcome = MLP([WIDTHS[-1], 64, 2], "relu", 0.1, keys[1]) if self.reward_head else None
        starts = jnp.zeros((STARTS, *image.shape), jnp.uint8)
        return Predictor(Sight.of_images(spec, self.encoder), network, outcome, starts)

    def loss(self, model: Predictor, steps: Trajectory, key: Array) -> tuple[Array, Metrics]:
        found = model.predict(model.frames(steps.obs), steps.action)
        error = squared_error(
            found.frame, model.frames(steps.next_obs)[..., -model.channels :]
        ).mean()
        if not self.reward_head:
            return error, {"frame_error": error}
        reward_error = jnp.mean((found.reward - steps.reward) ** 2)
        end_loss = optax.sigmoid_binary_cross_entropy(found.end, steps.terminated).mean()
        metrics = {"frame_error": error, "reward_error": reward_error, "end_loss": end_loss}
        return error + self.reward_weight * (reward_error + end_loss), metrics

    def update(
        self, model: Predictor, state: Any, batch: Trajectory, key: Array, clock: Clock
    ) -> tuple[Predictor, Any, Metrics]:
        model, state, metrics = super().update(model, state, batch, key, clock)
        seen = batch.obs[model.sight.images[0]][0]
        return replace(model, starts=jnp.resize(seen, model.starts.shape)), state, metrics
