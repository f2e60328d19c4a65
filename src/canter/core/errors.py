"""The errors that canter raises on purpose."""

import difflib
from collections.abc import Iterable


class CanterError(Exception):
    """A problem that the user can fix. Its message is one line: the cause and the remedy."""


class SettingError(CanterError, ValueError):
    """An unknown name, a bad value, or a method that cannot do what it was asked."""


class EnvError(CanterError, ValueError):
    """An environment returned something that breaks its own spaces, or is not a number."""


class DataError(CanterError, ValueError):
    """A log cannot be read, has a bad cell, or does not fit its task."""


class StorageError(CanterError):
    """A run's file is missing, damaged or in use, or cannot be written."""


class ProcessError(CanterError):
    """A part of a run failed and could not be replaced. `trace` is its own traceback."""

    def __init__(self, message: str, trace: str = "") -> None:
        super().__init__(message)
        self.trace = trace
        if trace:
            self.add_note(trace)


class SimulatorError(ProcessError):
    """That part is a simulator."""


class Diverged(CanterError):
    """The networks give NaN or infinity."""


def unknown(kind: str, name: object, known: Iterable[str], remedy: str = "") -> SettingError:
    """The error for a name that is not one of `known`, suggesting the nearest."""
    names = {str(option).lower(): str(option) for option in known}
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1)
    if nearest:
        remedy = f"Did you mean {names[nearest[0]]!r}?"
    remedy = remedy or f"Choose from: {', '.join(names.values())}."
    return SettingError(f"Unknown {kind} {name!r}. {remedy}")


def diverged(steps: int) -> Diverged:
    return Diverged(
        f"Training diverged by step {steps:,}: the networks give NaN or infinity. "
        "Lower learning_rate, or add normalize_obs and normalize_reward. debug_nans finds the "
        "first NaN."
    )
