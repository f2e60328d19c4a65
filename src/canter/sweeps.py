"""What a study trains: a plan for each count of levels, with each regulariser."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from canter.catalogue import name_of
from canter.config import Plan, flatten, listed, with_env_kwargs
from canter.core.agent import Addon
from canter.core.errors import SettingError
from canter.core.parsing import coerce, literal, plain_name, split_items
from canter.core.settings import Natural

LEVELS = (100, 500, 2000, 0)  # if nothing is swept
FEW_LEVELS = 500  # to compare regularisers on, if no count is set
OUTSIDE_BRACKETS = r"(?![^(\[]*[)\]])"


@dataclass(frozen=True)
class Arm:
    """One setting of a study, which is trained once for each seed."""

    levels: int  # 0 is unbounded
    regulariser: str
    plan: Plan

    @property
    def name(self) -> str:
        """Of its folder."""
        label = re.sub(r"[^a-z0-9.]+", "-", self.regulariser.lower()).strip("-")[:100]
        return f"levels-{self.levels or 'unbounded'}_{label}"


def arms_of(
    method: Any, env: Any, levels: Any, regularisers: Any, settings: Mapping[str, Any]
) -> list[Arm]:
    base = Plan.resolve(method, env, settings)
    if not base.protocol.has_levels:
        raise SettingError(
            f"A study needs a game with levels, by its id, and {base.env_name} is not one. "
            "Use CoinRun-v0 or a Procgen game such as CoinrunEasy-v0."
        )
    given = flatten(settings)
    own = with_env_kwargs(given).get("env_kwargs", {}).get("num_levels")
    if levels is not None and own is not None:
        raise SettingError("The number of levels is set twice, by levels and by num_levels.")
    if levels is None and (regularisers is not None or own is not None):
        levels = base.options.env_kwargs.get("num_levels", FEW_LEVELS)
    counts = map(_count, _items(LEVELS if levels is None else levels))
    arms = []
    for count in sorted(set(counts), key=lambda count: count or float("inf")):
        for item in _items("none" if regularisers is None else regularisers):
            label, addons, changes = _regulariser(item)
            changes |= {"env_kwargs.num_levels": count}
            changes |= {"addons": [*listed(given.get("addons")), *addons]}
            arms.append(Arm(count, label, Plan.resolve(method, env, given | changes)))
    names = [arm.name for arm in arms]
    if not arms or len(set(names)) < len(names):
        raise SettingError("A study needs at least one of each, and no regulariser twice.")
    return arms


def _items(given: Any) -> list[Any]:
    if isinstance(given, str):
        return split_items(given)
    if isinstance(given, Iterable) and not isinstance(given, Mapping):
        return [item for part in given for item in _items(part)]
    return [given]


def _count(item: Any) -> int:
    endless = item is None or plain_name(item) in ("unbounded", "unlimited", "inf")
    if isinstance(item, str) and re.fullmatch(r"0\d+", item):
        raise SettingError(f"levels has {item}. Commas part the counts, so write 1000, not 1,000.")
    return 0 if endless else coerce("each of levels", item, Natural)


def _regulariser(item: Any) -> tuple[str, list[Any], dict[str, Any]]:
    """The label, add-ons and settings of an object, a dict, or text like `cutout+dropout=0.1`."""
    if isinstance(item, Addon):
        usual = vars(type(item)())
        changed = ", ".join(f"{name}={x}" for name, x in vars(item).items() if x != usual[name])
        return name_of(type(item)) + (f"({changed})" if changed else ""), [item], {}
    if isinstance(item, Mapping) and item:
        settings = flatten(item)
        label = "+".join(f"{name}={value}" for name, value in settings.items())
        return label, listed(settings.pop("addons", None)), settings
    text = str(item or "none")
    addons, settings = [], {}
    for part in map(str.strip, re.split(r"\+(?!\d)" + OUTSIDE_BRACKETS, text)):
        name, equals, value = part.partition("=")
        if plain_name(name) == "batch_norm" or (equals and "(" not in name):
            (name,) = flatten({name: value})
            settings[name] = literal(value) if name.startswith("env_kwargs.") else value or True
        elif plain_name(name) in ("dropout", "weight_decay"):
            raise SettingError(f"{name} is a setting. Give its value, as in dropout=0.1.")
        elif plain_name(name) != "none":
            addons.append(part)
    return text, addons, settings
