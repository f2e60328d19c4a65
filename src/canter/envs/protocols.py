"""How each family of benchmarks is scored, by its id."""

from dataclasses import dataclass, field
from typing import Any

import gymnasium

from canter.envs import atari, procgen
from canter.envs.builtin import BUILTINS


@dataclass(frozen=True)
class Protocol:
    sampled: bool = False  # whether the published scores are of sampled actions
    has_levels: bool = False  # if so, env_kwargs takes num_levels, and split="test"
    overlay: tuple[int, int] = (0, 0)  # the corner of a frame that shows gauges
    score_range: tuple[float, float] | None = None  # what normalises to 0 and 1
    facts: dict[str, Any] = field(default_factory=dict)  # recorded with every result
    undrawn: dict[str, Any] = field(default_factory=dict)  # env_kwargs for a player with no eyes


def family_of(env: Any) -> str | None:
    """`CoinRun`, `Procgen` or `Atari`, for the ids of those."""
    name = _plain(env)
    if name in BUILTINS and name.startswith("CoinRun"):
        return "CoinRun"
    if procgen.PATTERN.fullmatch(name):
        return "Procgen"
    is_other = name in gymnasium.registry and not name.startswith("ALE/")
    return "Atari" if atari.PATTERN.fullmatch(name) and not is_other else None


def protocol_of(env: Any, kwargs: dict[str, Any], time_limit: int | None = None) -> Protocol:
    family = family_of(env)
    if family == "CoinRun":
        game: Any = BUILTINS[_plain(env)].maker(**kwargs)
        facts = game.options.to_json() | _seeds(game.options.seeds)
        return Protocol(True, True, game.overlay, facts=facts, undrawn={"view": "blank"})
    if family == "Procgen":
        options = procgen.ProcgenOptions(**kwargs)
        facts = options.to_json() | _seeds(options.seeds)
        overlay = (13, 26) if options.paint_vel_info else (0, 0)
        return Protocol(True, True, overlay, procgen.score_range(_plain(env)), facts)
    if family == "Atari":
        return Protocol(facts=atari_options(kwargs, time_limit).to_json())
    return Protocol()


def origin_of(env: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """What a policy remembers of the benchmark that it was trained on."""
    facts = protocol_of(env, kwargs).facts
    given = {name: facts[name] for name in kwargs if name in facts and name != "split"}
    return {"env": _plain(env), "env_kwargs": given} if given else {}


def as_in_training(origin: dict[str, Any], env: Any) -> dict[str, Any]:
    """The options that a policy was trained with, if `env` is that benchmark."""
    return origin["env_kwargs"] if origin.get("env") == _plain(env) else {}


def atari_options(kwargs: dict[str, Any], time_limit: int | None) -> atari.AtariOptions:
    options = atari.AtariOptions(**kwargs)
    return options.replace(max_frames=time_limit * options.frame_skip) if time_limit else options


def _seeds(seeds: range) -> dict[str, Any]:
    return {"level_seeds": [seeds[0], seeds[-1]]}


def _plain(env: Any) -> str:
    return env.strip().removeprefix("canter/") if isinstance(env, str) else ""
