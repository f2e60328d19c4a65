"""Training a model of the world, and scoring it on steps that it has not seen."""

import tempfile
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import jax
import numpy as np

import canter.api as api
from canter.agents.worlds import World, WorldAgent
from canter.catalogue import MODELS
from canter.config import flatten
from canter.core.errors import SettingError, unknown
from canter.core.parsing import plain_name
from canter.core.spec import Spec
from canter.core.trees import rows_of
from canter.core.types import Trajectory
from canter.envs.protocols import protocol_of
from canter.envs.sources import is_free
from canter.io.files import write_output
from canter.io.folder import Folder
from canter.logs.log import read_log
from canter.logs.recording import Recording, record_log
from canter.logs.writing import writer_for
from canter.nets.features import image_of
from canter.run import stored_task
from canter.worlds.drawing import sheet

STEPS, LANES, BATCH = 4096, 64, 128  # that it is scored on
ROWS, COLUMNS = 4, 8  # of the picture
BASELINES = {"copy_error": "copying the last frame", "one_colour_error": "a frame's mean colour"}


@dataclass(frozen=True)
class Modelled:
    """A trained model. It can stand wherever its run's path can."""

    path: Path
    picture: Path
    scores: dict[str, float]  # mean squared errors, with pixels from 0 to 1

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        (name,) = BASELINES.keys() & self.scores.keys()
        return (
            f"On unseen steps, its mean squared error is {self.scores['frame_error']:.3g}. That of "
            f"{BASELINES[name]} is {self.scores[name]:.3g}."
        )


def model(kind: Any, env: Any = None, *, trust: bool = False, **settings: Any) -> Modelled:
    """Train "next_frame" or "vae" on random play in `env`, or on `data`. Then score it, and draw
    `predictions.png`. `settings` are as in `train`.

    Given such a run in place of a kind, it only scores and draws, on any `env` or `data`.
    """
    data = settings.get("data")
    if isinstance(kind, WorldAgent) or (isinstance(kind, str) and plain_name(kind) in MODELS):
        if "seeds" in flatten(settings):
            raise SettingError("A model is trained on one seed at a time. Leave out seeds.")
        unscored: dict[str, Any] = {"eval_every": 0} if env else {}
        path = api.train(kind, env, **unscored | settings).path
        wrappers = {name: x for name, x in settings.items() if name == "wrappers"}
        return _judged(path, None if data else env, data, True, wrappers, held_out=True)
    if not (isinstance(kind, str | PathLike) and Folder(Path(kind)).is_run()):
        raise unknown(
            "kind of model", str(kind), MODELS, "Choose next_frame or vae, or give a run."
        )
    changes = flatten({name: x for name, x in settings.items() if name != "data"})
    return _judged(Path(kind).expanduser(), env, data, trust, changes, held_out=data is None)


def _judged(
    path: Path, env: Any, data: Any, trust: bool, changes: dict[str, Any], held_out: bool
) -> Modelled:
    policy, stored = api.load(path, trust=trust), Folder(path).read_settings()
    if not isinstance(world := policy.pure.model, World):
        raise SettingError(f"{path} is a policy, and no model. Train one: canter model vae ENV")
    if data is None and (env is not None or stored["runner"] != "offline"):
        steps = _played(path, policy.spec, env, trust, changes)
    else:
        options = stored["options"]
        columns = options["columns"] if held_out else {}
        found = read_log(options["data"] if data is None else data, columns).dataset(policy.spec)
        found = found.split(options["validation"])[1] if held_out else found
        steps = found.transitions().sample(STEPS)
    if not (count := len(steps.first)):
        raise SettingError(
            f"The model is saved in {path}, but no episode was held out to score it on. Give "
            f"another log: canter model {path} --data FILE"
        )
    errors, imagined = jax.jit(type(world).errors), jax.jit(type(world).imagined)
    parts = [errors(world, rows_of(steps, slice(at, at + BATCH))) for at in range(0, count, BATCH)]
    scores = {name: float(np.concatenate([x[name] for x in parts]).mean()) for name in parts[0]}
    pairs = [imagined(world, rows_of(steps, rows)) for rows in _stretches(steps)]
    write_output(picture := path / "predictions.png", sheet(image_of(policy.spec, ""), pairs))
    return Modelled(path, picture, scores)


def _played(path: Path, spec: Spec, env: Any, trust: bool, changes: dict[str, Any]) -> Trajectory:
    """New steps of random play, on unseen levels if the game has levels."""
    env, options = stored_task(path, spec, env, trust, changes)
    if protocol_of(env, options.env_kwargs).has_levels:
        options = options.replace(env_kwargs={"split": "test"} | options.env_kwargs)
    options = options.replace(num_envs=options.num_envs or (LANES if is_free(env) else 1))
    with tempfile.TemporaryDirectory() as folder:
        target = writer_for(Path(folder, "steps.npz"))
        log = record_log(None, env, options, Recording(steps=STEPS), *target)
        return read_log(log).dataset(spec).transitions().sample(STEPS)


def _stretches(steps: Trajectory) -> list[slice]:
    """A few runs of steps, spread evenly, each within one episode."""
    ends = np.append(np.flatnonzero(steps.first), count := len(steps.first))
    room = np.minimum(
        ends[np.searchsorted(ends, np.arange(count), "right")] - np.arange(count), COLUMNS
    )
    starts = np.flatnonzero(room == room.max())
    starts = np.unique(starts[np.linspace(0, len(starts), ROWS + 2, dtype=int)[1:-1]])
    return [slice(start, start + room.max()) for start in starts]
