"""Finding, and killing, the processes of a run on Ray."""

import time
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np
import psutil

import canter
from canter.io.folder import Folder


def titled(role, parent=None):
    found = []
    for child in (parent or psutil.Process()).children(recursive=True):
        with suppress(psutil.Error):
            found += [child] * " ".join(child.cmdline()).startswith(f"ray::canter_{role}")
    return sorted(found, key=lambda process: process.pid)


def survivors(processes, seconds=30):
    def alive(process):
        with suppress(psutil.Error):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + seconds
    while (left := list(filter(alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return left


def train_with(events, *args, **settings):
    """The rows of a run in `run`, during which each event happens at its share of the steps."""
    events = dict(events)
    for report in canter.iterate(*args, out="run", **settings):
        for share in [share for share in events if report.steps >= share * settings["steps"]]:
            events.pop(share)()
    assert not events
    return Folder(report.path).read_metrics()


def last_checkpoint(path="run"):
    checkpoints = Folder(Path(path)).checkpoints
    return checkpoints.read(checkpoints.path(checkpoints.steps()[-1])).arrays


def total_bytes(message):
    return sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(message))
