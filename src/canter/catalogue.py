"""Methods and add-ons by name."""

from collections import ChainMap
from typing import Any

from canter.addons.augment import ColorJitter, Cutout, Grayscale, Invert, RandomShift
from canter.addons.disagreement import Disagreement
from canter.addons.encoded import Encoded
from canter.addons.ex2 import EX2
from canter.addons.ficm import FICM
from canter.addons.forward import Forward
from canter.addons.her import HER
from canter.addons.netrand import NetRand
from canter.addons.normalize import NormalizeObs, NormalizeReward
from canter.addons.predict import Predict
from canter.addons.rewards import BestProgress, ClipReward, ScaleReward
from canter.addons.rnd import RND
from canter.addons.spectrum import Spectrum
from canter.addons.vdm import VDM
from canter.addons.visits import Visits
from canter.agents.a2c import A2C, A3C
from canter.agents.acer import ACER
from canter.agents.acktr import ACKTR
from canter.agents.bc import BC
from canter.agents.bcq import BCQ
from canter.agents.cql import CQL
from canter.agents.dqn import DQN, ApeX, Rainbow
from canter.agents.es import ES
from canter.agents.ga import GA
from canter.agents.gcg import GCG
from canter.agents.impala import IMPALA
from canter.agents.iql import IQL
from canter.agents.linucb import LinUCB
from canter.agents.marwil import MARWIL
from canter.agents.mbpo import MBPO
from canter.agents.next_frame import NextFrame
from canter.agents.ppo import PPO
from canter.agents.pqn import PQN
from canter.agents.reinforce import Reinforce
from canter.agents.sac import SAC
from canter.agents.td3 import DDPG, TD3, TD3BC
from canter.agents.trpo import TRPO
from canter.agents.vae import VAE
from canter.core.agent import Addon, Agent
from canter.core.code import CODE, reference, require_trust, resolve
from canter.core.errors import SettingError, unknown
from canter.core.parsing import plain_name

METHODS: dict[str, type[Agent]] = {
    "ppo": PPO,
    "dqn": DQN,
    "sac": SAC,
    "reinforce": Reinforce,
    "a2c": A2C,
    "a3c": A3C,
    "trpo": TRPO,
    "acktr": ACKTR,
    "impala": IMPALA,
    "acer": ACER,
    "rainbow": Rainbow,
    "apex": ApeX,
    "pqn": PQN,
    "td3": TD3,
    "ddpg": DDPG,
    "mbpo": MBPO,
    "gcg": GCG,
    "es": ES,
    "ga": GA,
    "linucb": LinUCB,
    "bc": BC,
    "marwil": MARWIL,
    "bcq": BCQ,
    "cql": CQL,
    "iql": IQL,
    "td3bc": TD3BC,
}
MODELS: dict[str, type[Agent]] = {"next_frame": NextFrame, "vae": VAE}  # of the world
ADDONS: dict[str, type[Addon]] = {
    "normalize_obs": NormalizeObs,
    "normalize_reward": NormalizeReward,
    "clip_reward": ClipReward,
    "scale_reward": ScaleReward,
    "best_progress": BestProgress,
    "her": HER,
    "forward": Forward,
    "rnd": RND,
    "disagreement": Disagreement,
    "ficm": FICM,
    "vdm": VDM,
    "ex2": EX2,
    "visits": Visits,
    "predict": Predict,
    "encoded": Encoded,
    "netrand": NetRand,
    "cutout": Cutout,
    "random_shift": RandomShift,
    "color_jitter": ColorJitter,
    "invert": Invert,
    "grayscale": Grayscale,
    "spectrum": Spectrum,
}
KINDS: dict[type, tuple[str, Any]] = {
    Agent: ("method", ChainMap(METHODS, MODELS)),
    Addon: ("add-on", ADDONS),
}


def register(name: str, cls: type[Agent] | type[Addon]) -> None:
    """Give your own method or add-on a name that `train` and saved runs can use."""
    table = KINDS[Agent if issubclass(cls, Agent) else Addon][1]
    taken = table.get(plain_name(name))
    if taken is not None and taken.__module__.startswith("canter."):
        raise SettingError(f"{name!r} is the name of a built-in. Choose another.")
    table[plain_name(name)] = cls


def look_up(given: Any, base: type) -> Any:
    """The subclass of `base` that a name, a `module:Class`, a class or an instance stands for."""
    kind, table = KINDS[base]
    if isinstance(given, str) and ":" not in given:
        if plain_name(given) not in table:
            raise unknown(kind, given, table)
        return table[plain_name(given)]
    found = resolve(given) if isinstance(given, str) else given
    found = found if isinstance(found, type) else type(found)
    if not issubclass(found, base):
        example = next(iter(METHODS if base is Agent else ADDONS))
        raise SettingError(
            f"The {kind} must be a name such as {example!r}, or a "
            f"canter.{base.__name__}, not {found.__name__}."
        )
    return found


def name_of(cls: type) -> str:
    names = [name for name, entry in (METHODS | MODELS | ADDONS).items() if entry is cls]
    return names[0] if names else cls.__name__.lower()


def class_to_json(cls: type) -> Any:
    return name_of(cls) if cls in (METHODS | MODELS | ADDONS).values() else {CODE: reference(cls)}


def class_from_json(data: Any, base: type, setting: str, trust: bool) -> Any:
    text = data[CODE] if isinstance(data, dict) else data
    if isinstance(data, dict) or ":" in text:
        require_trust(text, setting, trust)
    return look_up(text, base)
