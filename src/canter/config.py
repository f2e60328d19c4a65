"""All that defines a run, resolved from a preset, a file and the user's own settings."""

import platform
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from canter.addons.encoded import Encoded
from canter.agents.vae import VAE
from canter.analysis.measures import Measure
from canter.catalogue import ADDONS, METHODS, class_from_json, class_to_json, look_up, name_of
from canter.core.agent import Addon, Agent
from canter.core.code import CODE, reference, require_trust
from canter.core.env import Env
from canter.core.errors import SettingError, unknown
from canter.core.parsing import coerce, listed, parse_call, plain_name
from canter.core.settings import Settings
from canter.envs.options import EnvOptions
from canter.envs.protocols import Protocol, protocol_of
from canter.io.config_file import read_config
from canter.io.folder import read_policy
from canter.options import Options
from canter.presets import preset_for
from canter.runners.cluster.options import ClusterOptions

OFFLINE_STEPS = 20_000
SCORING = "eval_every", "measures", "monitor", "stop_at", "patience", "video_every"


@dataclass(frozen=True)
class Plan:
    agent: Agent
    addons: tuple[Addon, ...]
    env: Any
    options: Options
    out: Path | None = None

    @classmethod
    def resolve(cls, method: Any, env: Any, given: Mapping[str, Any]) -> Self:
        """Later layers win: the method's defaults, its preset, the `config` file, the rest."""
        layers = given_settings(given)
        top = layers[1]
        in_file = layers[0].pop("method", None), layers[0].pop("env", None)
        method, env = method or in_file[0], in_file[1] if env is None else env
        if method is None:
            raise SettingError(f"No method was given. Choose from: {', '.join(METHODS)}.")
        kind = look_up(method, Agent)
        choices = [layer.pop("preset") for layer in layers if "preset" in layer]
        choice = coerce("preset", [True, *choices][-1], bool | str)
        if choice and isinstance(method, str) and isinstance(env, str):
            variant = plain_name(choice) if isinstance(choice, str) else None
            layers.insert(0, flatten(preset_for(name_of(kind), env, variant, layers[0] | top)))
        elif isinstance(choice, str):
            raise SettingError(f"preset={choice} needs the method and the environment by name.")
        named = [item for layer in layers for item in listed(layer.pop("addons", None))]
        settings = {name: value for layer in layers for name, value in layer.items()}
        # Wrappers of rewards are add-ons too. As such they leave the scores raw.
        wrappers = listed(settings.get("wrappers"))
        settings["wrappers"] = [item for item in wrappers if not _is_addon(item)]
        out = coerce("out", settings.pop("out", None), str | None)
        of_agent = {name: settings.pop(name) for name in kind.hints() if name in settings}
        agent = method.replace(**of_agent) if isinstance(method, Agent) else kind(**of_agent)
        addons = _addons([*agent.own_addons, *named, *filter(_is_addon, wrappers)])
        _, of_addons, of_run = _route(with_env_kwargs(settings), kind, addons.keys())
        changed = tuple(_filled_in(one.replace(**of_addons[cls])) for cls, one in addons.items())
        plan = cls(agent, changed, env, Options(**of_run), Path(out).expanduser() if out else None)
        if plan.is_offline and "steps" not in of_run:
            return plan.changed({"steps": OFFLINE_STEPS})
        asked = isinstance(method, Agent) or any("warmup" in layer for layer in layers[-2:])
        if plan.options.data and "warmup" in kind.hints() and not asked:
            return plan.changed({"warmup": 0})  # the log stands in for random steps
        return plan

    @property
    def is_offline(self) -> bool:
        """Whether it learns from its log alone. An environment then gives spaces and scores."""
        online = self.options.online
        online = self.env is not None and not self.agent.offline if online is None else online
        return bool(self.options.data) and not online

    def require_teacher(self) -> None:
        """Refuse a plan with nothing to learn from, or with settings for what it lacks."""
        options, name = self.options, name_of(type(self.agent))
        if not options.data and (
            options.online is False or (self.agent.offline and not options.online)
        ):
            raise SettingError(
                f"{name} is to learn from a log. Give one with --data, or to go on from a trained "
                "policy in an environment, use --init-from and --online."
            )
        if not self.is_offline and self.env is None:
            raise SettingError(
                "No environment was given. Pass an id such as CartPole-v1, or a log with --data."
            )
        if not (self.is_offline or self.agent.improves):
            raise SettingError(f"{name} only imitates, so it cannot go online. Use marwil or iql.")
        self._require_placement()
        needs = {} if options.data else dict.fromkeys(["columns", "ope_every"], "a log")
        if self.env is None:
            needs = dict.fromkeys([*EnvOptions.hints(), *SCORING], "an environment")
        for setting, lacking in needs.items():
            if getattr(options, setting) != getattr(Options(), setting):
                raise SettingError(f"{setting} needs {lacking}. Give one, or leave it out.")

    def _require_placement(self) -> None:
        options = self.options
        changed = {name for name, x in vars(Options()).items() if getattr(options, name) != x}
        if not options.actors:
            for name in changed & ClusterOptions.hints().keys():
                raise SettingError(f"{name} is for a run on Ray. Give --actors, or leave it out.")
            return
        if self.is_offline:
            raise SettingError("Actors play, and this run learns from its log. Leave out actors.")
        for name in changed & {"debug_nans", "devices", "lockstep"}:
            raise SettingError(f"{name} is for a run in one process. Leave out it or actors.")
        if not (isinstance(self.env, str | Env) or callable(self.env)):
            raise SettingError(
                "An instance cannot be in several processes. For actors, pass the environment as "
                "an id, or as a function that makes it."
            )

    @property
    def env_name(self) -> str:
        """Or with none, the log's."""
        env, data = self.env, self.options.data
        if env is None and data:
            return Path(data[0]).name if isinstance(data[0], str) else "a log"
        return env if isinstance(env, str) else getattr(env, "__name__", type(env).__name__)

    @property
    def protocol(self) -> Protocol:
        return protocol_of(self.env, self.options.env_kwargs, self.options.time_limit)

    def with_evaluation(self) -> Self:
        """With the task's own defaults for evaluation filled in."""
        options, levels = self.options, self.protocol.has_levels
        if options.env_kwargs.get("split") == "test" and levels:
            raise SettingError("Test levels must stay unseen in training. Leave out split.")
        every, needed = (
            options.eval_every,
            options.may_stop or options.eval_workers or [*map(Measure.of, options.all_measures)],
        )
        if needed and every == 0:
            raise SettingError(
                "Measures, early stops and eval_workers need evaluation. Leave out eval_every=0."
            )
        if every is None and (needed or levels):
            every = -(-options.steps // (20 if options.may_stop else 10))
        episodes = options.eval_episodes or (200 if levels else 20)
        return replace(self, options=options.replace(eval_every=every, eval_episodes=episodes))

    def of_seed(self, seed: int, **resolved: Any) -> Self:
        """One seed's plan, as that of an ordinary run."""
        return replace(self, options=self.options.replace(seed=seed, seeds=None, **resolved))

    def changed(self, settings: Mapping[str, Any]) -> Self:
        """The plan of another run, which differs in some flat settings."""
        given = dict(settings)
        kwargs = with_env_kwargs(given).get("env_kwargs", {})
        given = {name: x for name, x in given.items() if not name.startswith("env_kwargs")}
        of_agent, of_addons, of_run = _route(given, type(self.agent), map(type, self.addons))
        options = self.options.replace(**of_run, env_kwargs=self.options.env_kwargs | kwargs)
        addons = tuple(addon.replace(**of_addons[type(addon)]) for addon in self.addons)
        return replace(self, agent=self.agent.replace(**of_agent), addons=addons, options=options)

    def to_json(self) -> dict[str, Any]:
        env = self.env
        if env is not None and not is_id(env):
            env = {CODE: env if isinstance(env, str) else reference(env)}
        packages = ("jax", "jaxlib", "equinox", "optax", "gymnasium", "numpy")
        return {
            "method": class_to_json(type(self.agent)),
            "env": env,
            "agent": self.agent.to_json(),
            "addons": [[class_to_json(type(addon)), addon.to_json()] for addon in self.addons],
            "options": self.options.to_json(),
            "protocol": self.protocol.facts,
            "versions": {"python": platform.python_version()}
            | {name: import_module(name).__version__ for name in packages},
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any], given: Mapping[str, Any], trust: bool) -> Self:
        """A stored plan, with changes. `given` may also pass code that the file only names."""
        given = flatten(given)
        env, method = given.pop("env", None), given.pop("method", None)
        kind = (
            look_up(method, Agent)
            if method
            else class_from_json(data["method"], Agent, "method", trust)
        )
        stored = _stored_addons(data["addons"], listed(given.pop("addons", None)), trust)
        options = data.get("options", {})
        given = with_env_kwargs(given, options, trust)
        of_agent, of_addons, of_run = _route(given, kind, stored.keys())
        if env is not None and data.get("env") is None and options.get("data"):
            of_run.setdefault("online", True)  # what else would it be given one for?
        if data.get("runner") == "offline":  # it has not played, so how it would is still open
            open_still = of_run.keys() & (EnvOptions.fixed() | ClusterOptions.fixed())
            options = {name: x for name, x in options.items() if name not in open_still}
        return cls(
            _revive(kind, data["agent"], of_agent, trust),
            tuple(_revive(addon, stored[addon], of_addons[addon], trust) for addon in stored),
            env if env is not None else stored_env(data, trust),
            _revive(Options, options, of_run, trust),
        )


def given_settings(given: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those of the `config` file, and the rest, each flat."""
    top = flatten({name: x for name, x in given.items() if name != "out" or x is not None})
    config = top.pop("config", None)
    if not isinstance(config, Mapping | None):
        config = read_config(Path(config))
    return [flatten(config or {}), top]


def flat_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A stored plan as one table, by the names that `train` takes. Code is `module:name`."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict) and value.keys() in ({CODE}, {"$tuple"}):
            return plain(*value.values())
        if isinstance(value, dict):
            return {name: plain(item) for name, item in value.items()}
        return [plain(item) for item in value] if isinstance(value, list) else value

    data = plain(dict(stored))
    flat = {"method": data["method"], "env": data["env"], **data["agent"], **data["options"]}
    flat |= {f"env_kwargs.{name}": x for name, x in flat.pop("env_kwargs", {}).items()}
    flat["addons"] = [name for name, _ in data["addons"]]
    for name, settings in data["addons"]:
        flat |= {f"{re.split('[:.]', name)[-1].lower()}.{n}": x for n, x in settings.items()}
    return flat


def is_id(env: Any) -> bool:
    """Whether `env` is a name under which no code is imported."""
    return isinstance(env, str) and ":" not in env and not env.startswith("<")


def stored_env(data: Mapping[str, Any], trust: bool) -> str | None:
    env = data.get("env")
    text = env[CODE] if isinstance(env, dict) else env
    if isinstance(env, dict) or ":" in (text or ""):
        require_trust(str(text), "env", trust)
    return text


def with_env_kwargs(
    settings: Mapping[str, Any], stored: Mapping[str, Any] | None = None, trust: bool = False
) -> dict[str, Any]:
    """Flat settings, with each `env_kwargs.NAME` laid over the stored ones, as one dict."""
    prefix = "env_kwargs."
    rest = {name: value for name, value in settings.items() if not name.startswith(prefix)}
    given = {name.removeprefix(prefix): settings[name] for name in settings if name not in rest}
    given = coerce("env_kwargs", rest.pop("env_kwargs", None) or {}, dict[str, Any]) | given
    if not given:
        return rest
    kept = {n: x for n, x in (stored or {}).get("env_kwargs", {}).items() if n not in given}
    return rest | {
        "env_kwargs": EnvOptions.from_json({"env_kwargs": kept}, trust, {}).env_kwargs | given
    }


def flatten(settings: Mapping[Any, Any]) -> dict[str, Any]:
    """Tables become dotted names, and names lose their case, but for an environment's own."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        head, dot, tail = str(key).partition(".")
        name = "env_kwargs" if dot and plain_name(head) == "env" else plain_name(head)
        if isinstance(value, Mapping) and not dot and name not in ("config", "data"):
            name = "env_kwargs" if name == "env" else name
            items = [(name, str(key), item) for key, item in value.items()]
        else:
            items = [(name, tail, value)]
        for name, tail, item in items:
            tail = tail.strip() if name == "env_kwargs" else plain_name(tail)
            full = tail if name in ("agent", "options") and tail else f"{name}.{tail}".rstrip(".")
            if full in flat:
                raise SettingError(f"{full} is set twice. Keep one.")
            flat[full] = item
    return flat


def _is_addon(item: Any) -> bool:
    name = plain_name(item.partition("(")[0]) if isinstance(item, str) else None
    return isinstance(item, Addon) or name in ADDONS


def _addons(items: Iterable[Any]) -> dict[type, Addon]:
    addons = {}
    for item in items:
        name, args, settings = parse_call(item) if isinstance(item, str) else (item, [], {})
        if args:
            raise SettingError(f"Name the settings of {item}, as in {name}(warmup=1000).")
        kind = look_up(name, Addon)
        addons[kind] = item if isinstance(item, Addon) else kind(**settings)
    return addons


def _filled_in(addon: Addon) -> Addon:
    """A borrowed encoder's sizes are stored with the run, so that its policy stands alone."""
    if not isinstance(addon, Encoded):
        return addon
    if addon.run is None:
        raise SettingError("encoded needs a trained VAE. Write it as encoded(run=runs/vae).")
    manifest = read_policy(path := Path(addon.run).expanduser().absolute())[1]
    if manifest.get("method") != name_of(VAE):
        raise SettingError(f"{addon.run} is no VAE. Train one with: canter model vae ENV")
    sizes = {name: manifest["agent"][name] for name in ("encoder", "width", "latent")}
    return addon.replace(run=str(path), **sizes)


def _stored_addons(data: list[Any], passed: list[Any], trust: bool) -> dict[type, Any]:
    """Each add-on's class and stored settings. Classes that the user passes need no import."""
    classes = {cls.__name__: cls for cls in (look_up(item, Addon) for item in passed)}
    stored = {}
    for name, settings in data:
        label = re.split("[:.]", name[CODE].strip("<>"))[-1] if isinstance(name, dict) else ""
        stored[classes.get(label) or class_from_json(name, Addon, "addons", trust)] = settings
    for cls in set(classes.values()) - stored.keys():
        raise SettingError(f"This run has no {cls.__name__}. Start a new one, with init_from.")
    return stored


def _route(
    settings: Mapping[str, Any], agent: type[Agent], addons: Iterable[type]
) -> tuple[dict[str, Any], dict[type, dict[str, Any]], dict[str, Any]]:
    """Sort flat settings into the method's, each add-on's, and the run's."""
    of_agent, of_run = {}, {}
    of_addons: dict[type, dict[str, Any]] = {addon: {} for addon in addons}
    by_name = {name_of(addon): addon for addon in of_addons}
    for name, value in settings.items():
        head, _, tail = name.partition(".")
        if name in agent.hints():
            of_agent[name] = value
        elif name in Options.hints():
            of_run[name] = value
        elif head == "columns":
            of_run.setdefault("columns", {})[tail] = value
        elif head in by_name and tail:
            of_addons[by_name[head]][tail] = value
        elif head in ADDONS:
            raise SettingError(f"{name} is for an add-on. Add {head} with --with or addons=.")
        elif owners := [cls.__name__ for cls in METHODS.values() if name in cls.hints()]:
            raise SettingError(
                f"{agent.__name__} has no setting {name!r}. {', '.join(owners)} can take it."
            )
        else:
            known = [*agent.hints(), *Options.hints(), "addons", "preset"]
            raise unknown("setting", name, known, f"`canter list {name_of(agent)}` shows them all.")
    return of_agent, of_addons, of_run


def _revive(
    kind: type[Settings], stored: dict[str, Any], changes: dict[str, Any], trust: bool
) -> Any:
    settings = kind.from_json(stored, trust, changes)
    now = settings.to_json()
    for name in changes.keys() & kind.fixed() & stored.keys():
        passed_again = isinstance(stored[name], dict) and isinstance(now[name], dict)
        if now[name] != stored[name] and not passed_again:
            raise SettingError(
                f"{name} cannot change in a run that exists: it is {stored[name]!r}. "
                "Start a new run, from these weights if they fit, with init_from."
            )
    return settings
