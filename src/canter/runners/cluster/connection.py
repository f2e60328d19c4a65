"""Starting a private Ray that stays on loopback, or joining the user's."""

import logging
import os
import secrets
import signal
import site
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from canter.core.errors import SettingError
from canter.core.extras import require

BEYOND_LOOPBACK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"  # it applies on Linux too
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
LOCAL = "local"


def import_ray() -> Any:
    """Ray reads some variables as it is imported, so it is imported as for a private cluster."""
    with _variables(QUIET | {BEYOND_LOOPBACK: "0"}):
        return require("ray", "ray")


@contextmanager
def privately(home: Path) -> Iterator[None]:
    """What Ray starts in here listens on loopback alone, and calls nobody.

    It would ask cloud metadata services who hosts it, but for a cluster's settings in its HOME.
    That is the empty folder `home`, which also gets a token for this cluster alone.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / ".ray").mkdir(0o700)
    (token := home / ".ray/auth_token").touch(0o600)
    token.write_text(secrets.token_hex())
    _reconfigure(loopback=True)  # the user may have imported Ray already
    private = {BEYOND_LOOPBACK: "0", "HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}
    with _variables(QUIET | private), warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", r"os\.fork"
        )  # JAX's, though each fork is to run a program
        yield


@contextmanager
def connected(address: str | None, cpus: int) -> Iterator[bool]:
    """Whether the cluster is a private one. A connection that the user has made is left open."""
    ray = import_ray()
    if ray.is_initialized():
        yield False
        return
    with tempfile.TemporaryDirectory(prefix="canter-") as home, ExitStack() as stack:
        stack.callback(_reconfigure, asked := os.getenv(BEYOND_LOOPBACK) == "0")
        stack.callback(ray.shutdown)
        with _keeping_sigterm():
            if address not in (None, LOCAL):
                _reconfigure(asked)
                _join(ray, str(address))
            else:
                with privately(Path(home)):
                    ray.init(
                        LOCAL,
                        num_cpus=cpus,
                        include_dashboard=False,
                        logging_level=logging.WARNING,
                        _node_ip_address="127.0.0.1",
                    )
        yield address in (None, LOCAL)


def _reconfigure(loopback: bool) -> None:
    """Ray keeps these for the life of the process, which may meet several clusters."""
    ray = import_ray()
    constants = ray._private.ray_constants
    constants.ENABLE_RAY_CLUSTER, constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = not loopback, False
    ray._raylet.AuthenticationTokenLoader.instance().reset_cache()


def _join(ray: Any, address: str) -> None:
    if "://" in address:
        raise SettingError(
            f"address={address!r} is for Ray Client, which canter cannot use. Run it on a node of "
            "the cluster, with --address auto."
        )
    try:
        with _variables(QUIET):
            ray.init(address, logging_level=logging.WARNING)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise SettingError(
            f"Cannot join the Ray cluster at {address}: {error}. Start it first, and run canter "
            "on one of its nodes."
        ) from None


@contextmanager
def _variables(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray's own handler would exit without saving."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
