"""Parsing the command line, and turning results and errors into output. JAX loads only after."""

import argparse
import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any, NoReturn

from canter.core.errors import CanterError, ProcessError, SettingError
from canter.version import __version__

ANY_SETTING = "Any setting can also be a flag, as in --learning-rate 1e-3. See: canter list METHOD"
ENV_HELP = "a Gymnasium id, or module:function from the current folder"


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        self.flags: set[str] = set()
        self.takes_settings: dict[str, Parser] = {}  # the commands that do, by name
        super().__init__(**options)

    def add_argument(self, *names: str, **options: Any) -> argparse.Action:
        self.flags.update(names)
        return super().add_argument(*names, **options)

    def error(self, message: str) -> NoReturn:
        raise SettingError(f"{message}. See: {self.prog} --help")


def build_parser() -> Parser:
    parser = Parser(prog="canter", description="Deep reinforcement learning on JAX.")
    parser.add_argument("--version", action="version", version=f"canter {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, takes_settings: bool = True) -> Any:
        epilog = ANY_SETTING if takes_settings else None
        sub = commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
        )
        sub.add_argument("--json", action="store_true", help="print one JSON object")
        if takes_settings:
            parser.takes_settings[name] = sub
            sub.add_argument(
                "--set",
                action="append",
                default=[],
                metavar="NAME=VALUE",
                help="change a setting; env.NAME goes to the environment",
            )
        if name in ("resume", "eval", "export", "ope"):
            sub.add_argument("run", metavar="RUN", help="a run's folder")
        if name in ("resume", "eval", "play", "record"):
            sub.add_argument("--env", help=f"in place of the run's own: {ENV_HELP}")
        if name in ("resume", "eval", "export", "play", "report", "ope", "record", "model"):
            sub.add_argument("--trust", action="store_true", help="import code that the run names")
        if name in ("eval", "export", "play", "ope", "record"):
            sub.add_argument("--best", action="store_true", help="the best policy, not the last")
        if name in ("train", "resume", "tune", "ope", "model"):
            about = "a log: CSV, TSV, JSON Lines, Parquet, .npz, HDF5 or Minari; may be repeated"
            sub.add_argument("--data", action="append", metavar="FILE", help=about)
            about = "your name for a column of the log, as in reward=profit or obs=price,stock"
            sub.add_argument("--column", action="append", metavar="ROLE=NAME", help=about)
        if name in ("eval", "play", "record"):
            either: dict[str, Any] = {"dest": "greedy", "default": None}
            sub.add_argument("--sample", action="store_false", help="sampled actions", **either)
            usual = "the default, but on games with levels"
            sub.add_argument("--greedy", action="store_true", help=usual, **either)
            sub.add_argument("--backend", metavar="B", help="native, gymnasium or envpool")
        return sub.add_argument

    add = command("train", "Train a method on an environment, or on a log.")
    add("method", nargs="?", metavar="METHOD", help="such as ppo (see list), or module:Class")
    add("env", nargs="?", metavar="ENV", help=ENV_HELP)
    add("--steps", metavar="N", help="environment steps, over all environments; offline, updates")
    add("--num-envs", metavar="N", help="environments that run side by side")
    add("--seed", metavar="S", help="default: 0")
    add("--seeds", metavar="K", help="train K seeds from S on, each in its own folder")
    add("--out", metavar="DIR", help="default: a new folder under runs/")
    add("--backend", metavar="B", help="native, gymnasium or envpool")
    add("--device", metavar="D", help="auto, cpu, gpu or gpu:1")
    add("--actors", metavar="N", help="processes that play, on Ray")
    add("--address", metavar="A", help="of your Ray cluster, or auto; default: a private one")
    add("--with", dest="addons", action="append", metavar="ADDON", help="such as normalize_obs")
    add("--config", metavar="FILE", help="settings in TOML, YAML or JSON")
    add("--preset", metavar="NAME", help="no, or a variant such as paper; see: canter list METHOD")

    add = command("study", "Compare success on training and unseen levels, over seeds.")
    add("method", metavar="METHOD", help="such as ppo (see list), or module:Class")
    add("env", metavar="ENV", help="a game with levels, such as CoinRun-v0 or CoinrunEasy-v0")
    add("--levels", action="append", metavar="N,N", help="to train on, as in 100,1000,unbounded")
    add(
        "--regularisers",
        "--regularizers",
        action="append",
        metavar="R,R",
        help="add-ons or settings to compare, as in none,cutout,netrand+dropout=0.1",
    )
    add("--seeds", metavar="K", help="default: 3")
    add("--steps", metavar="N", help="for each run")
    add("--episodes", metavar="N", help="to score each run on, for each split; default: 1000")
    add("--out", metavar="DIR", help="default: a new folder under runs/. A study there goes on")
    add("--with", dest="addons", action="append", metavar="ADDON", help="for every run")

    add = command("resume", "Continue a run from its last checkpoint, or a study or a search.")
    add("--steps", metavar="N", help="a new total, in place of the run's budget")

    add = command("eval", "Score a run's policy.")
    add("--episodes", metavar="N", default=100, help="default: 100")
    add("--seed", metavar="S", default=0, help="default: 0")
    add("--device", metavar="D", default="auto", help="auto, cpu, gpu or gpu:1")
    add("--checkpoints", action="store_true", help="also score every checkpoint that was kept")
    many: dict[str, Any] = {"action": "append", "default": []}
    about = "from each episode's info: KEY, or last:, sum:, mean:, min:, max: or sharpe:KEY"
    add("--measure", "--measures", dest="measures", metavar="M", help=about, **many)
    about = "score at each value of an argument of the environment: g=2,10 or g=FIRST:LAST:COUNT"
    add("--sweep", metavar="NAME=VALUES", help=about, **many)
    add("--csv", metavar="FILE", help="also write the scores as a table")

    add = command("ope", "Estimate a policy's return from a log, with no environment.")
    add("--gamma", metavar="G", help="default: 1, for no discount")
    add("--sample", action="store_true", help="judge sampled actions, not greedy ones")
    add("--held-out", action="store_true", help="use only the episodes that training left out")

    add = command("record", "Write a log of a policy's steps, with their probabilities.")
    add("source", metavar="RUN|ENV", help="a run; or an environment, for random actions")
    about = "FILE.parquet, FILE.npz, or a folder named like mine-v0 for a Minari data set"
    add("--out", metavar="FILE", required=True, help=about)
    add("--episodes", metavar="N", help="default: 100")
    add("--steps", metavar="N", help="in place of whole episodes")
    add("--epsilon", metavar="E", help="the share of uniformly random actions; default: 0")
    add("--noise-std", metavar="S", help="of noise on continuous actions, scaled to [-1, 1]")
    add("--seed", metavar="S", help="default: 0")

    add = command("model", "Train a model of the world, score it, and draw its predictions.")
    add("kind", metavar="KIND|RUN", help="next_frame or vae; or such a run, to score and draw it")
    add("env", nargs="?", metavar="ENV", help=f"to play at random: {ENV_HELP}")
    add("--steps", metavar="N", help="environment steps; from a log, updates")
    add("--seed", metavar="S", help="default: 0")
    add("--out", metavar="DIR", help="default: a new folder under runs/")

    add = command("export", "Write a policy as ONNX, checked under onnxruntime.", False)
    add("file", metavar="FILE.onnx")
    add("--stochastic", action="store_true", help="sample, from noise that is an input")

    add = command("play", "Watch a policy in a window or a video, or play at the keyboard.")
    about = "a run or an ONNX file; or an environment, for random actions or the keyboard"
    add("source", nargs="?", metavar="RUN|FILE.onnx|ENV", help=about)
    add("--out", metavar="FILE", help="write a .gif or an .mp4, with no display needed")
    add("--episodes", metavar="N", help="default: 1 for a video, or until the window is closed")
    add("--steps", metavar="N", help="end after this many; default: 10000 for a video")
    add("--seed", metavar="S", help="default: 0")
    add("--fps", metavar="N", help="default: the environment's own")
    add("--keyboard", action="store_true", help="play it yourself")
    add("--keys", metavar="KEY=ACTION,...", help="as in left=0,right=1,right+up=2,none=3")
    add("--plot", metavar="FILE", help="write the rewards as a .png or a .pdf")

    add = command("tune", "Search for a method's best settings, with Optuna.")
    add("method", nargs="?", metavar="METHOD", help="such as ppo (see list), or module:Class")
    add("env", nargs="?", metavar="ENV", help=ENV_HELP)
    add("--trials", metavar="N", help="default: 32")
    add("--seeds", metavar="K", help="for each trial; default: 3")
    add("--steps", metavar="N", help="for each seed of a trial")
    about = "in place of the method's space: log(A,B), uniform(A,B), near_one, int or choice(...)"
    add("--search", metavar="NAME=RANGE", help=about, **many)
    add("--space", metavar="FILE", help="the same, in TOML, YAML or JSON")
    add("--out", metavar="DIR", help="default: a new folder under runs/. A search there goes on")
    add("--with", dest="addons", action="append", metavar="ADDON", help="for every trial")
    add("--config", metavar="FILE", help="settings for every trial")

    add = command("report", "Write one HTML page on runs, and its figures.", False)
    add("runs", nargs="+", metavar="RUN", help="a run, or any folder that holds some")
    add("--out", metavar="FILE", default="report.html", help="default: report.html")
    add("--figures", metavar="FORMAT", default="png", help="png, pdf or none; default: png")
    add("--metric", metavar="NAME", help="to score runs by, such as eval_success")
    add("--minimize", action="store_true", help="if less of it is better")
    about = "play your own simulators too, or nothing; default: standard environments"
    add("--clips", action=argparse.BooleanOptionalAction, help=about)

    add = command("list", "Show methods, add-ons and environments.", takes_settings=False)
    add("name", nargs="?", metavar="NAME", help="a method or add-on whose settings to show")

    add = command("check", "Try an environment with random actions, and report its faults.")
    add("env", metavar="ENV", help=ENV_HELP)
    add("--steps", metavar="N", default=1000, help="default: 1000")
    return parser


def parse(words: Sequence[str]) -> argparse.Namespace:
    """A flag that no command declares is a setting: `--gamma 0.9` is `--set gamma=0.9`."""
    parser, words = build_parser(), list(words)
    command = parser.takes_settings.get(words[0])
    for index, word in reversed(list(enumerate(words))):
        name, equals, _ = word.partition("=")
        if command and word.startswith("--") and len(word) > 2 and name not in command.flags:
            bare = index + 1 == len(words) or words[index + 1].startswith("--")
            value = "" if equals else "=true" if bare else f"={words.pop(index + 1)}"
            words[index] = f"--set={word[2:]}{value}"
    return parser.parse_args(words)


@contextmanager
def output_to_stderr() -> Iterator[None]:
    """Keep standard output for the result, whatever a simulator prints, in Python or in C."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def strict(value: Any) -> Any:
    """JSON has no infinity, so an endless interval's ends are null."""
    if isinstance(value, dict):
        return {name: strict(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    try:
        args = parse(words or ["--help"])
        with output_to_stderr():
            from canter.cli.commands import COMMANDS

            data, text, status = COMMANDS[args.command](args)
    except CanterError as error:
        data, text, status = {"error": " ".join(str(error).split())}, "", 2
        if isinstance(error, ProcessError):
            print(error.trace, end="", file=sys.stderr)
            status = 1
    except KeyboardInterrupt:
        data, text, status = {"error": "Interrupted before anything changed."}, "", 130
    if "error" in data:
        print(f"canter: {data['error']}", file=sys.stderr)
    if "--json" in words or text:
        print(json.dumps(strict(data)) if "--json" in words else text)
    return status
