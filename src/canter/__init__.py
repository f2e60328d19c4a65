"""Deep reinforcement learning on JAX.

Names load on first use, so that the command line and simulator workers start without JAX.
"""

import os
from importlib import import_module
from typing import Any

from canter.envs.builtin import register as _register_environments
from canter.version import __version__ as __version__

_HOMES = {  # __init__.pyi lists the same names, for type checkers
    "addons.augment": "ColorJitter Cutout Grayscale Invert RandomShift",
    "addons.bonus": "Bonus",
    "addons.disagreement": "Disagreement",
    "addons.encoded": "Encoded",
    "addons.ex2": "EX2",
    "addons.ficm": "FICM",
    "addons.forward": "Forward",
    "addons.her": "HER",
    "addons.images": "ImageAddon",
    "addons.netrand": "NetRand",
    "addons.normalize": "NormalizeObs NormalizeReward",
    "addons.predict": "Predict",
    "addons.rewards": "BestProgress ClipReward ScaleReward",
    "addons.rnd": "RND",
    "addons.spectrum": "Spectrum",
    "addons.vdm": "VDM",
    "addons.visits": "Visits",
    "agents.a2c": "A2C A3C",
    "agents.acer": "ACER",
    "agents.acktr": "ACKTR",
    "agents.bc": "BC",
    "agents.bcq": "BCQ",
    "agents.cql": "CQL",
    "agents.dqn": "ApeX DQN Rainbow",
    "agents.es": "ES",
    "agents.ga": "GA",
    "agents.gcg": "GCG",
    "agents.impala": "IMPALA",
    "agents.iql": "IQL",
    "agents.linucb": "LinUCB",
    "agents.logged": "OfflineAgent",
    "agents.marwil": "MARWIL",
    "agents.mbpo": "MBPO",
    "agents.neural": "NeuralAgent",
    "agents.next_frame": "NextFrame",
    "agents.population": "Population",
    "agents.ppo": "PPO",
    "agents.pqn": "PQN",
    "agents.reinforce": "Reinforce",
    "agents.replaying": "ReplayAgent",
    "agents.sac": "SAC",
    "agents.td3": "DDPG TD3 TD3BC",
    "agents.trpo": "TRPO",
    "agents.vae": "VAE",
    "analysis.scores": "Score",
    "analysis.sweep": "Sweep",
    "api": "evaluate export iterate load make_envs ope play record resume sweep train",
    "catalogue": "register",
    "core.actions": "Action",
    "core.agent": "Addon Agent Model",
    "core.curves": "Clock Curve Linear Piecewise Staircase",
    "core.env": "Env HostEnv Step",
    "core.errors": "CanterError DataError EnvError ProcessError SettingError SimulatorError "
    "StorageError",
    "core.policy": "Policy",
    "core.spec": "Spec",
    "core.types": "Schedule Trajectory",
    "envs.portable": "PadActions RandomActions ShowLast StickyActions",
    "io.dashboards": "Dashboards",
    "judging.valuation": "Valuation",
    "logs.log": "Log read_log",
    "logs.recording": "Recorded",
    "replay.buffer": "Batch Replay",
    "reports.writing": "Findings report",
    "run": "Interrupted Report Run Runs",
    "studies": "Study study",
    "trainer": "Trainer",
    "tuning.search": "Search tune",
    "viewing.stage": "Episode",
    "worlds.dream": "Dream",
    "worlds.modelling": "Modelled model",
}
_MODULE_OF = {name: module for module, names in _HOMES.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)

# JAX would otherwise take three quarters of a GPU's memory at its first use.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
_register_environments()


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'canter' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"canter.{_MODULE_OF[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
