"""One environment, played step by step, with a picture of each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from PIL import Image

from canter.core.env import HostEnv
from canter.core.errors import SettingError
from canter.core.observations import Observation
from canter.core.seeds import derive_seed, seed_words
from canter.core.spec import Spec
from canter.envs.options import EnvOptions
from canter.envs.protocols import protocol_of
from canter.envs.sources import opened

USUAL_FPS = 15
SMALLEST = 256  # pixels; a smaller picture is enlarged a whole number of times
Player = Callable[[Observation, bool], Any]  # a batch of one, and whether it starts an episode


class Episode(NamedTuple):
    rewards: list[float]
    ended: bool = False  # otherwise it was cut short, or still goes on
    success: bool | None = None

    def to_json(self) -> dict[str, Any]:
        facts = {"return": sum(self.rewards), "length": len(self.rewards), "ended": self.ended}
        return facts if self.success is None else facts | {"success": self.success}

    def __str__(self) -> str:
        success = "" if self.success is None else ", success" if self.success else ", no success"
        end = success if self.ended else ", cut short"
        return f"return {sum(self.rewards):.6g} in {len(self.rewards):,} steps{end}"


class Camera(gymnasium.Wrapper):
    """Takes a picture inside each reset and step, so an episode's last one is not lost."""

    def __init__(self, env: gymnasium.Env, film: list[Any]) -> None:
        super().__init__(env)
        self._film, self._mode = film, env.unwrapped.render_mode
        self.works = "rgb_array" in (self._mode, *env.metadata.get("render_modes", ()))
        if self.works:
            env.unwrapped.render_mode = "rgb_array"

    def reset(self, **options: Any) -> Any:
        return self._after(self.env.reset(**options))

    def step(self, action: Any) -> Any:
        return self._after(self.env.step(action))

    def hand_back(self) -> None:
        self.env.unwrapped.render_mode = self._mode

    def _after(self, outcome: Any) -> Any:
        try:
            self._film += [np.array(self.env.render())] if self.works else []
        except gymnasium.error.DependencyNotInstalled as error:
            raise SettingError(f"The environment cannot draw itself: {error}") from None
        return outcome


class Stage:
    """An environment that cannot draw itself is shown as its first image observation."""

    def __init__(
        self, envs: HostEnv, camera: Camera | None, film: list[Any], sampled: bool
    ) -> None:
        self.envs, self.camera, self._film = envs, camera, film
        self.sampled = sampled  # whether the task's protocol samples actions
        self.spec = Spec(envs.observation_space, envs.action_space, envs.stack)
        self.fps = (camera.metadata.get("render_fps") if camera else None) or USUAL_FPS
        self._draws = camera is not None and camera.works
        if not (self._draws or any(image.layout for image in self.spec.images.values())):
            raise SettingError(
                "This environment has nothing to show. List 'rgb_array' in its "
                "metadata['render_modes'], and have render() return an RGB array."
            )

    def play(self, player: Player, seed: int) -> Iterator[tuple[np.ndarray, Episode]]:
        """Each picture, with its episode so far. Episodes follow one another without end."""
        self._film.clear()
        obs, first = self.envs.reset(derive_seed(seed, "play")), True
        while True:
            if first:
                episode = Episode([])
                yield self._picture(obs), episode
            step = self.envs.step(player(obs, first))
            if step.valid is None or step.valid[0]:
                episode.rewards.append(float(step.reward[0]))
                if step.terminated[0] or step.truncated[0]:
                    won = None if step.success is None else bool(step.success[0])
                    episode = Episode(episode.rewards, True, won)
                yield self._picture(step.next_obs), episode
            obs, first = step.obs, bool(step.first[0])

    def _picture(self, obs: Observation) -> np.ndarray:
        if self._draws:
            picture = self._film.pop(0)
        else:
            name, image = next(item for item in self.spec.images.items() if item[1].layout)
            picture = image.channels_last(obs[name])[0, ..., -image.colours :]
        picture = picture[..., 0] if picture.shape[2:] == (1,) else picture
        if (
            picture.dtype != np.uint8
            or picture.shape[2:] not in ((), (3,), (4,))
            or picture.ndim < 2
        ):
            raise SettingError(
                f"render() gave {picture.dtype} of shape {picture.shape}. Return uint8 of shape "
                "(rows, columns, 3)."
            )
        zoom = -(-SMALLEST // max(picture.shape[:2]))
        return np.asarray(Image.fromarray(picture).convert("RGB")).repeat(zoom, 0).repeat(zoom, 1)


@contextmanager
def staged(env: Any, options: EnvOptions, seed: int) -> Iterator[Stage]:
    """A game with levels is played on unseen ones, unless `split` is set."""
    cameras: list[Camera] = []
    film: list[Any] = []

    def mount(inner: gymnasium.Env) -> Camera:
        cameras.append(Camera(inner, film))
        return cameras[-1]

    if getattr(env, "num_envs", 1) > 1:
        raise SettingError("A batch cannot be watched. Pass one environment, or its function.")
    protocol = protocol_of(env, options.env_kwargs)
    kwargs = ({"split": "test"} if protocol.has_levels else {}) | options.env_kwargs
    one = options.plain(1, workers=None, env_kwargs=kwargs)
    with opened(env, one, 1, derive_seed(seed, "play"), mount) as envs:
        assert isinstance(envs, HostEnv)
        try:
            yield Stage(envs, cameras[0] if cameras else None, film, protocol.sampled)
        finally:
            for camera in cameras:
                camera.hand_back()


def acting(policy: Any, stage: Stage, seed: int, greedy: bool | None) -> Player:
    """A `Policy`, an exported one or, for None, uniform legal actions."""
    random = np.random.default_rng(seed_words(seed, "play"))
    if policy is None:
        return lambda obs, first: stage.spec.random_actions(obs, random)
    policy.spec.require_fit(stage.envs.observation_space, stage.envs.action_space)
    greedy = not stage.sampled if greedy is None else greedy
    memory = blank = np.zeros((1, policy.memory_size), np.float32)

    def player(obs: Observation, first: bool) -> Any:
        nonlocal memory
        action, memory = policy.act(obs, blank if first else memory, None if greedy else random)
        return action

    return player
