"""Which of a file's columns plays which role.

A role is one of `SINGLE`, or one of `PARTED`, perhaps with the key of a part, as in `obs.speed`.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from canter.core.errors import DataError, SettingError, unknown
from canter.core.observations import MASK
from canter.core.parsing import listed, plain_name

# Each role's usual names. Of those that a file has, the first is taken.
SINGLE = {
    "episode": "episode episode_id episodes",
    "step": "step timestep steps",
    "reward": "reward rewards",
    "terminated": "terminated terminal terminals terminations done dones",
    "truncated": "truncated timeout timeouts truncations",
    "action_prob": "action_prob action_probs propensity",
}
MASKS = {f"next_obs.{MASK}": f"next_{MASK} next_{MASK}s", f"obs.{MASK}": f"{MASK} {MASK}s"}
PARTED = {
    "next_obs": "next_obs next_observation next_observations next_state next_states",
    "obs": "obs observation observations state states",
    "action": "action actions",
}
NEEDED = "obs", "action", "reward", "terminated"
INDEX = r"\[(?P<inside>\d+)\]|(?P<index>\d+)"
# What may follow a name: nothing, an index, a nested key, or a key and perhaps an index.
ENDINGS = (
    "",
    rf"[ _-]?(?:{INDEX})",
    r"/(?P<key>.+)",
    rf"(?P<mark>[._ -])(?P<key>.+?)(?:(?:[ _]|(?=\[))(?:{INDEX}))?",
)


class Group(NamedTuple):
    places: tuple[int, ...]  # among the file's columns
    vector: bool  # whether they are the elements of one, in order


class Missing(DataError):
    """The columns lack a role that every log needs."""


def roles_of(names: Sequence[str], mapping: Mapping[str, Any], label: str) -> dict[str, Group]:
    """`mapping` gives a role the user's own name, a list of names, or `none`."""
    roles: dict[str, Group] = {}
    given = {_checked(role): value for role, value in mapping.items()}
    for role, value in given.items():
        roles |= _mapped(role, value, names, label)
    for role, usual in (SINGLE | MASKS | PARTED).items():
        taken = {place for group in roles.values() for place in group.places}
        free = {place: name for place, name in enumerate(names) if place not in taken}
        if role not in given and not any(n not in MASKS for n in given if role_of(n) == role):
            found = (_named(role, stem, free, label) for stem in usual.split())
            roles = next(filter(None, found), {}) | roles
    present = {role_of(role) for role in roles.keys() - MASKS.keys()}
    for role in (*NEEDED, *["episode"] * ("step" in roles)):
        if role not in present and (role not in given or role in PARTED):
            without = {"episode": "step", "obs": "", "action": ""}.get(role, role)
            raise Missing(
                f"{label} has no column for {role}, among {_shown(names)}. Name yours with "
                f"--column {role}=NAME" + f", or say --column {without}=none" * bool(without) + "."
            )
    return dict(sorted(roles.items()))


def role_of(name: str) -> str:
    return name.partition(".")[0]


def role_for(base: str, key: str) -> str:
    """That of a part. An observation's only field, or the one beside its mask, is called `obs`."""
    return base if key in ("", "obs" * (base != "action")) else f"{base}.{key}"


def ignored(names: Sequence[str], roles: Mapping[str, Group]) -> list[str]:
    """A note on the columns that play no role, if there are any."""
    used = {place for group in roles.values() for place in group.places}
    rest = [name for place, name in enumerate(names) if place not in used and name.strip()]
    return [f"Ignored: {_shown(rest)}."] if rest else []


def _checked(role: str) -> str:
    base, _, key = str(role).strip().partition(".")
    base = plain_name(base)
    if base in (MASK, f"next_{MASK}"):
        return f"{base.removesuffix(MASK)}obs.{MASK}"
    if base not in (PARTED if key else SINGLE | PARTED):
        raise unknown("role of a column:", role, [*SINGLE, *PARTED, MASK])
    return role_for(base, key)


def _mapped(role: str, value: Any, names: Sequence[str], label: str) -> dict[str, Group]:
    if isinstance(value, str) and (found := _named(role, value, dict(enumerate(names)), label)):
        return found
    plain, places = [name.strip().lower() for name in names], []
    for name in map(str, listed(value)):
        if name.strip().lower() not in plain:
            raise Missing(f"{label} has no column {name!r}, for {role}. It has {_shown(names)}.")
        places.append(names.index(name) if name in names else plain.index(name.strip().lower()))
    if places[1:] and role in SINGLE:
        raise SettingError(f"{role} is one column, not {value!r}.")
    return {role: Group(tuple(places), role not in SINGLE)} if places else {}


def _named(role: str, stem: str, names: Mapping[int, str], label: str) -> dict[str, Group]:
    """The columns called `stem`, and its elements and parts, if the role can have any."""
    start = "[ _-]?".join(map(re.escape, re.split("[ _-]", stem.strip())))
    endings = ENDINGS[: 1 if role in SINGLE else 4 if role in PARTED else 2]
    parts: dict[str, dict[int | None, int]] = defaultdict(dict)
    loose = set()  # as in action_name, which may be no part of the action
    for place, name in names.items():
        matches = (re.fullmatch(start + end, name.strip(), re.I | re.S) for end in endings)
        if match := next(filter(None, matches), None):
            found = match.groupdict()
            key, index = found.get("key", "").replace("/", "."), found.get("inside")
            index = index or found.get("index")
            part = role_for(role, key if name.strip()[0].islower() else key.lower())
            if parts[part].setdefault(int(index) if index else None, place) != place:
                raise DataError(f"{label} has the column {name!r} twice. Keep one.")
            loose |= {part} if found.get("mark", ".") != "." and part not in MASKS else set()
    groups = {}
    for part in parts.keys() - (loose if role in parts else set()):
        if None in (places := parts[part]):
            groups[part] = Group((places[None],), False)
            continue
        order = sorted(index for index in places if index is not None)
        if order[-1] - order[0] >= len(order):
            lacking = next(i + 1 for i in order if i + 1 not in places)
            raise DataError(
                f"{label} has elements {order[0]} to {order[-1]} of {part}, but not {lacking}. "
                f"Add that column, or list the columns with --column {part}=NAME,NAME."
            )
        groups[part] = Group(tuple(places[index] for index in order), True)
    return groups


def _shown(names: Sequence[str], most: int = 12) -> str:
    more = f" and {len(names) - most} more" * (len(names) > most)
    return ", ".join(repr(name[:40]) for name in names[:most]) + more
