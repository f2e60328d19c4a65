"""The settings that say how environments are made."""

from collections.abc import Callable
from dataclasses import field
from typing import Annotated, Any, Literal, Self

from canter.core.errors import SettingError, unknown
from canter.core.parsing import listed, parse_call, plain_name
from canter.core.settings import FIXED, Count, Natural, Positive, Settings
from canter.envs.portable import WRAPPERS


class EnvOptions(Settings):
    """How environments are made."""

    num_envs: Annotated[Count | None, FIXED] = None
    backend: Annotated[Literal[None, "native", "gymnasium", "envpool"], FIXED] = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[Callable[..., Any], ...] = ()
    frame_stack: Annotated[Count | None, FIXED] = None  # by default 4 on Atari, and otherwise 1
    time_limit: Count | None = None
    workers: Natural | None = None
    env_groups: Count | None = None  # that step in turn, while the policy acts for the others
    lockstep: bool = True  # if not, workers step whenever they are ready, also during learning
    step_timeout: Positive = 300.0

    def __init__(self, **given: Any) -> None:
        super().__init__(**given | {"wrappers": [*map(_wrapper, listed(given.get("wrappers")))]})

    def plain(self, num_envs: int | None, **changes: Any) -> Self:
        """For some environments that step together, as those that score or show a policy do."""
        return self.replace(num_envs=num_envs, env_groups=1, lockstep=True, **changes)

    def to_json(self) -> dict[str, Any]:
        data = super().to_json()
        pairs = zip(self.wrappers, data["wrappers"], strict=True)
        return data | {
            "wrappers": [str(w) if type(w) in WRAPPERS.values() else x for w, x in pairs]
        }


def _wrapper(given: Any) -> Any:
    """The built-in wrapper that some text describes. All else is left as it is."""
    if not isinstance(given, str) or ":" in given:
        return given
    name, args, settings = parse_call(given)
    if plain_name(name) not in WRAPPERS:
        raise unknown(
            "wrapper", name, WRAPPERS, f"Choose from: {', '.join(WRAPPERS)}, or module:function."
        )
    kind = WRAPPERS[plain_name(name)]
    try:
        return kind(*args, **settings)
    except TypeError:
        raise SettingError(f"Cannot read {given!r}. Write it as {kind()}.") from None
