"""EnvPool's batches of simulators, which step in threads of their own."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from canter.core.errors import SettingError, unknown
from canter.core.extras import require
from canter.core.observations import Observation
from canter.core.seeds import derive_seed
from canter.envs.vector import Threaded


class EnvPool(Threaded):
    """A lane whose episode ends is reset at once, so none idles for a step and none is dropped."""

    def __init__(self, name: str, count: int, seed: int, settings: dict[str, Any]) -> None:
        envpool = require("envpool", "envpool")
        if name not in envpool.list_all_envs():
            known = envpool.list_all_envs()
            raise unknown("EnvPool id", name, known, "See envpool.list_all_envs().")
        self._make: Callable[..., Any] = partial(envpool.make_gymnasium, name, num_envs=count)
        self._name, self._settings, self.num_envs = name, settings, count
        super().__init__(self._seeded(seed), owned=True)
        self._mode = AutoresetMode.DISABLED

    def _seeded(self, seed: int) -> Any:
        self._unused_seed: int | None = seed
        seeds = [derive_seed(seed, "lane", lane) for lane in range(self.num_envs)]
        try:
            return self._make(seed=seeds, **self._settings)
        except TypeError as error:
            raise SettingError(f"Cannot make {self._name}: {error}. Check env_kwargs.") from None

    def _start(self, seed: int) -> tuple[Any, dict[str, Any]]:
        if seed != self._unused_seed:  # a pool takes its seeds only when it is made
            self._envs.close()
            self._envs = self._seeded(seed)
        self._unused_seed = None
        return self._envs.reset()

    def _restarted(self, obs: Observation, ended: np.ndarray) -> Observation:
        raw, info = self._envs.reset(np.flatnonzero(ended).astype(np.int32))
        obs = {name: batch.copy() for name, batch in obs.items()}
        for name, rows in self._encode(raw, int(ended.sum())).items():
            obs[name][info["env_id"]] = rows
        return obs
