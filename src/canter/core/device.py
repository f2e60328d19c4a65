"""Where programs run, and how they are compiled."""

import ctypes
import os
import platform
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from canter.core.code import cache_folder
from canter.core.convolutions import channels_last
from canter.core.errors import SettingError
from canter.core.jaxprs import fingerprint
from canter.core.nans import watching

CACHE_BYTES = 2**31
# Handing the small operations of most RL networks to other threads costs more than it saves.
# Large matrix products still use every core.
CPU_OPTIONS = {"xla_cpu_multi_thread_eigen": False, "xla_cpu_prefer_vector_width": 512}

# XLA allocates its working memory anew at each call. By default glibc hands that back to the
# system each time, and faulting it in again halves the speed of work on images. These are
# M_MMAP_THRESHOLD (older versions refuse the larger size), M_TRIM_THRESHOLD and M_TOP_PAD.
ALLOCATOR = [(-3, 2**25), (-3, 2**30), (-1, 2**30), (-2, 2**26)]


@cache
def configure() -> None:
    """Set JAX's defaults for training. Whatever the user has set wins."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "jax"))
        _default("jax_compilation_cache_max_size", CACHE_BYTES)
        _default("jax_persistent_cache_min_compile_time_secs", 0.05)
    _default("jax_cpu_enable_async_dispatch", False)  # a third of the cost of a small call
    if platform.libc_ver()[0] == "glibc" and not any(n.startswith("MALLOC_") for n in os.environ):
        for option, size in ALLOCATOR:
            ctypes.CDLL(None).mallopt(option, size)


def _default(option: str, value: object) -> None:
    if option.upper() not in os.environ:
        jax.config.update(option, value)


def gpu_helps(parameters: int, fused_lanes: int) -> bool:
    """Small networks on few environments spend a GPU's time on launching kernels."""
    return parameters >= 100_000 or fused_lanes >= 128


def choose_device(name: str, helps: Callable[[], bool]) -> Any:
    """The device called `name` (`cpu`, `gpu`, `gpu:1`), or for `auto` the one that suits."""
    configure()
    if name == "auto":
        return jax.devices(None if jax.default_backend() != "cpu" and helps() else "cpu")[0]
    kind, _, index = name.lower().partition(":")
    try:
        return jax.devices(kind)[int(index or 0)]
    except RuntimeError, IndexError, ValueError:
        found = sorted({f"{d.platform}:{d.id}" for d in [*jax.devices(), *jax.devices("cpu")]})
        raise SettingError(
            f"There is no device {name!r}. Choose from: auto, {', '.join(found)}. "
            "A GPU needs JAX's GPU build, such as pip install 'jax[cuda13]'."
        ) from None


def tracing_for_cpu() -> bool:
    """Whether the program that is being traced will run on a CPU."""
    device = jax.config.values["jax_default_device"] or jax.default_backend()
    return getattr(device, "platform", device) == "cpu"


def free_bytes(device: Any) -> int:
    """How much more memory a program on `device` can have."""
    if device.platform != "cpu":
        stats = device.memory_stats()
        return stats["bytes_limit"] - stats["bytes_in_use"]
    import psutil

    free, limit = psutil.virtual_memory().available, Path("/sys/fs/cgroup/memory.max")
    if limit.exists() and (text := limit.read_text().strip()).isdigit():  # in a container
        free = min(free, int(text) - psutil.Process().memory_info().rss)
    return free


class Program:
    """A function that is traced now and compiled ahead of time, so it never compiles again.

    Programs compile in the background, beside the tracing of the next one.
    """

    def __init__(self, function: Callable[..., Any], device: Any, *args: Any, donate: Any = ()):
        self._device, self._donate = device, donate
        with jax.default_device(device):
            self._traced = traced = jax.jit(function, donate_argnums=donate).trace(*args)
            fast = channels_last(traced.jaxpr) if device.platform == "cpu" else traced.jaxpr
            if fast is not traced.jaxpr:
                results = jax.tree.structure(traced.out_info)

                def rearranged(*args: Any) -> Any:
                    return jax.tree.unflatten(results, jaxpr_as_fun(fast)(*jax.tree.leaves(args)))

                function = rearranged
                self._traced = jax.jit(function, donate_argnums=donate).trace(*args)
        self._function = function
        self.shapes = jax.tree.map(
            lambda info: jax.ShapeDtypeStruct(info.shape, info.dtype), self._traced.out_info
        )

    def compile(self, optimise: bool = True, split_loops: bool = True) -> Future[Any]:
        """`split_loops` lets a CPU share each loop between its cores, which pays for long ones."""
        options: dict[str, Any] = CPU_OPTIONS if optimise else {"xla_backend_optimization_level": 0}
        if not split_loops:
            options = options | {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}
        with jax.default_device(self._device):
            lowered = self._traced.lower()
        threads = ThreadPoolExecutor(1)
        compiled = threads.submit(self._fitting, lowered, options)
        threads.shutdown(wait=False)
        return compiled

    def calling_back(self, *args: Any) -> Callable[..., Any]:
        """Compiled, if it calls Python. Only a plain `jit` starts such a program quickly."""
        options = CPU_OPTIONS if self._device.platform == "cpu" else None
        jitted = jax.jit(self._function, donate_argnums=self._donate, compiler_options=options)

        def call(*args: Any) -> Any:
            with jax.default_device(self._device):
                return jitted(*args)

        with jax.default_device(self._device):
            self._fitting(jitted.trace(*args).lower(), None)
        return call

    def fingerprint(self) -> tuple[Any, ...]:
        return fingerprint(self._traced.jaxpr), jax.tree.structure(self.shapes), self._device

    def watched(self, ignored: Sequence[int] = ()) -> Callable[..., Any]:
        """Compiled, to raise where a NaN came from if one is in any but the `ignored` outputs.

        That runs a call again, so its arguments must not have been donated.
        """
        return watching(self.compile().result(), self._traced.jaxpr, ignored)

    def _fitting(self, lowered: Any, options: dict[str, Any] | None) -> Any:
        compiled = lowered.compile(options if self._device.platform == "cpu" else None)
        needed = compiled.memory_analysis().temp_size_in_bytes
        if needed > 2**28 and needed > (free := free_bytes(self._device)):
            raise SettingError(
                f"An update needs {needed / 1e9:,.1f} GB of working memory, but {free / 1e9:,.1f} "
                "GB is free. Use smaller minibatches, smaller networks or a shorter rollout."
            )
        return compiled
