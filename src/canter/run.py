"""What training gives back, and saved policies."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from canter.addons.encoded import Encoded
from canter.config import Plan, stored_env, with_env_kwargs
from canter.core.code import CODE
from canter.core.errors import SettingError, StorageError, unknown
from canter.core.policy import Policy, policy_shapes
from canter.core.spec import Spec
from canter.core.trees import filled, mismatch, named
from canter.envs.options import EnvOptions
from canter.envs.protocols import as_in_training
from canter.io.folder import Folder, read_policy
from canter.nets.features import image_of


@dataclass(frozen=True)
class Report:
    """One row of a run's metrics, with the policy as it was then."""

    seed: int
    steps: int
    metrics: dict[str, float]
    path: Path
    policy: Policy = field(repr=False)
    _note: Callable[[Mapping[str, float]], None] = field(repr=False)

    def log(self, values: Mapping[str, float] | None = None, **more: float) -> None:
        """Add your own numbers to this row, in the run's metrics and on its dashboards."""
        self._note({**(values or {}), **more})


@dataclass(frozen=True)
class Run:
    """A finished or interrupted run. It can stand wherever its path can."""

    path: Path
    seed: int
    runner: str
    device: str
    steps: int  # the run's total so far
    seconds: float  # of this call, as are the next two
    compile_seconds: float
    steps_per_second: float  # with compilation and evaluation left out
    policy: Policy = field(repr=False)
    stopped: str | None = None  # `target` or `plateau`, if that ended it
    log: dict[str, Any] | None = field(default=None, repr=False)  # what was found in its data

    @property
    def metrics(self) -> list[dict[str, float]]:
        """Every row logged so far."""
        return Folder(self.path).read_metrics()

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class Runs:
    """The runs of several seeds, as a sequence."""

    path: Path
    runs: Sequence[Run]
    seconds: float  # of this call, for all of them
    compile_seconds: float

    def __getitem__(self, index: int) -> Run:
        return self.runs[index]

    def __iter__(self) -> Iterator[Run]:
        return iter(self.runs)

    def __len__(self) -> int:
        return len(self.runs)

    def __fspath__(self) -> str:
        return str(self.path)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped training. `run` has been saved: a `Run`, `Runs`, `Study` or `Search`."""

    def __init__(self, run: Any) -> None:
        super().__init__(f"Saved. To go on: canter resume {run.path}")
        self.run = run


def load_policy(path: Path, best: bool, trust: bool, code: Mapping[str, Any]) -> Policy:
    arrays, manifest = read_policy(path, best)
    try:
        # A policy needs no optimiser, so one that is the user's own code is not asked for.
        agent = {name: value for name, value in manifest["agent"].items() if name != "optimizer"}
        stored = {"method": manifest["method"], "agent": agent, "addons": manifest["addons"]}
        spec = Spec.from_json(manifest["spec"])
    except (KeyError, TypeError, AttributeError) as error:
        raise StorageError(f"{path} is not a policy: it lacks {error}.") from None
    plan = Plan.from_json(stored, code, trust)
    shapes = policy_shapes(plan.agent, plan.addons, spec)
    if problem := mismatch(named(shapes), arrays):
        raise StorageError(f"{path} does not fit its networks' code: {problem}. Use the original.")
    return Policy(filled(shapes, arrays), spec)


def stored_task(
    path: Path | None, spec: Spec | None, env: Any, trust: bool, changes: Mapping[str, Any]
) -> tuple[Any, EnvOptions]:
    """A run's own environment, or `env`, made as in training where it is the same one."""
    folder = Folder(path) if path and path.expanduser().is_dir() else None
    stored = folder.read_settings() if folder else {}
    own = env is None or (isinstance(env, str) and stored.get("env") in (env, {CODE: env}))
    env = stored_env(stored, trust) if env is None else env
    if env is None:
        raise SettingError(f"{path or 'The policy'} names no environment. Give one with --env.")
    kept: dict[str, Any] = {}
    if spec:
        kept = {"frame_stack": spec.stack, "env_kwargs": as_in_training(spec.origin, env)}
    if own and stored:
        names = ("backend", "env_kwargs", "wrappers", "time_limit", "step_timeout")
        kept |= {name: stored["options"][name] for name in names}
    return env, EnvOptions.from_json(kept, trust, with_env_kwargs(changes, kept, trust))


def starting_spec(plan: Plan) -> Spec | None:
    """That of the policy which `init_from` names."""
    source = plan.options.init_from
    return None if source is None else Spec.from_json(read_policy(Path(source))[1]["spec"])


def starting_weights(plan: Plan, spec: Spec) -> dict[str, np.ndarray]:
    """Those that come from other runs, checked against the new policy."""
    return _inherited(plan, spec) | _borrowed(plan, spec)


def _borrowed(plan: Plan, spec: Spec) -> dict[str, np.ndarray]:
    """The encoder that `encoded` names."""
    for addon in plan.addons:
        if isinstance(addon, Encoded) and addon.run:
            arrays, manifest = read_policy(Path(addon.run))
            theirs, ours = (
                image_of(x, "encoded") for x in (Spec.from_json(manifest["spec"]), spec)
            )
            if theirs.size != ours.size:
                raise SettingError(
                    f"{addon.run} was trained on images of shape {theirs.shape}, and these are "
                    f"{ours.shape}. Use the same environment and frame_stack."
                )
            needed = named({"stats": {type(addon).__name__: addon.init(spec, 1)[0]}})
            found = (x for name, x in sorted(arrays.items()) if ".embedding." in name)
            return dict(zip(sorted(needed), found, strict=True))
    return {}


def _inherited(plan: Plan, spec: Spec) -> dict[str, np.ndarray]:
    """Those that `init_from` and `init_parts` ask for."""
    source, parts = plan.options.init_from, plan.options.init_parts
    if source is None:
        if parts:
            raise SettingError("init_parts needs init_from, the run to take them from.")
        return {}
    found, _ = read_policy(Path(source))
    needed = named(policy_shapes(plan.agent, plan.addons, spec))
    if parts:
        paths = [name.split(".")[1:] for name in needed if name.startswith("model.")]
        known = {".".join(path[:n]): None for path in paths for n in range(1, len(path) + 1)}
        for part in parts:
            if part not in known:
                tops = ", ".join(name for name in known if "." not in name)
                raise unknown("part", part, known, f"Choose from, or from within: {tops}.")

        def chosen(name: str) -> bool:
            return any(f"{name}.".startswith(f"model.{part}.") for part in parts)

        # Weights mean little without the statistics of their inputs, so those come if they fit.
        stats = {n: x for n, x in needed.items() if n.startswith("stats.")}
        with_stats = not mismatch(
            stats, {name: found[name] for name in stats.keys() & found.keys()}
        )
        needed = {n: x for n, x in needed.items() if chosen(n) or (with_stats and n in stats)}
        found = {n: x for n, x in found.items() if chosen(n) or n in needed}
    if problem := mismatch(needed, found):
        raise SettingError(
            f"Cannot start from {source}: {problem}. Use the same networks and add-ons, or take "
            "only what fits with init_parts."
        )
    return found


def is_finite(policy: Policy) -> bool:
    return all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(policy.pure))
