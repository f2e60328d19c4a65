"""How well CoinRun is learned on a CPU. See docs/benchmarks.md. Tuning used seeds below 100."""

import argparse
import tempfile

from speed import ours

import canter
from canter.analysis.blind import best_blind
from canter.envs.options import EnvOptions

EPISODES = 4000


def blind(game: str = "CoinRun-v0", episodes: int = 20_000, trials: int = 400) -> None:
    score, cycle = best_blind(game, EnvOptions(), episodes, trials=trials)
    print(f"best blind policy: {score}\n{cycle.round(2)}")


def trained(flags: str, game: str = "CoinRun-v0") -> None:
    run = ours(f"ppo {game} --device cpu --seed 1001 {flags}", f"--episodes {EPISODES}")
    low, high = run["eval"]["success_interval"]
    print(
        f"{run['steps']:,} steps, {run['process_seconds']:.0f} s in all, "
        f"{run['steps_per_second']:,.0f} steps/s: {run['eval']['success_rate']:.1%} "
        f"({low:.1%} to {high:.1%}) of unseen levels"
    )


def gap() -> None:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"steps": 1_500_000, "seed": 1000, "eval_every": 0, "out": args.out or folder}
        print(canter.study("ppo", "CoinRun-v0", levels=[20, 200, 0], seeds=3, **settings))


ROWS = {
    "blind": blind,
    "blind-procgen": lambda: blind("CoinrunEasy-v0", 2000, 20),
    "blind-maze": lambda: blind("CoinRunMaze-v0", 4000, 150),
    "preset": lambda: trained(""),
    "blank": lambda: trained("--set env.view=blank"),
    "gap": gap,
    "maze": lambda: trained("", "CoinRunMaze-v0"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(ROWS)}; by default all")
    parser.add_argument("--out", help="where to keep the study")
    args = parser.parse_args()
    for row in args.rows or ROWS:
        print(row, flush=True)
        ROWS[row]()
