"""What the daily tools cost. See docs/benchmarks.md."""

import json
import shutil
import statistics
import sys
import tempfile
import time
import timeit
from pathlib import Path
from typing import Any

from speed import main, process, summarise, theirs

CANTER = [sys.executable, "-m", "canter"]
DEFAULT_RUNS = (
    "ppo CartPole-v1",
    "ppo Pendulum-v1",
    "dqn CartPole-v1 --preset no",
    "sac Pendulum-v1",
    "ppo CartPole-v1 --backend gymnasium",
    "dqn CartPole-v1 --preset no --backend gymnasium",
)
# RL Zoo's layout for CartPole, on both sides. peer_jobs.py has the same space, pruner and checks.
SEARCH = "ppo CartPole-v1 --preset no --num-envs 8 --rollout 32 --epochs 20 --minibatches 1"
SEARCH += " --steps 25000 --trials 32 --seeds 1 --fresh-seeds 2"


def overhead(_: Path, runs: int) -> None:
    """The share of a run that the loop spends on logging and checkpoints, by its own clock."""
    from canter.io.files import read_manifest

    for line in DEFAULT_RUNS:
        shares: dict[str, list[float]] = {"cold": [], "warm": [], "training": []}
        for _run in range(runs):
            with tempfile.TemporaryDirectory() as folder:
                for cache in ("cold", "warm"):
                    run = process([*CANTER, "train", *line.split(), "--json"], folder)
                    times = read_manifest(Path(run["out"], "policy.safetensors"))["times"]
                    training = run["steps"] / run["steps_per_second"]
                    # The last checkpoint cannot hold its own time, so take the mean of the others.
                    keeping = times["logging"] + times["saving"] * 11 / 10
                    shares[cache].append(keeping / run["seconds"])
                shares["training"].append(keeping / training)
        figures = (f"{statistics.median(x):.1%} {name}" for name, x in shares.items())
        print(f"  {line}: {1000 * keeping:.0f} ms; {', '.join(figures)}", flush=True)


def search(python: Path, pairs: int) -> None:
    ratios = []
    for seed in range(100, 100 + 10 * pairs, 10):
        with tempfile.TemporaryDirectory() as folder:
            mine = process([*CANTER, "tune", *SEARCH.split(), f"--seed={seed}", "--json"], folder)
        peer = theirs(python, f"sb3_search {seed}")
        ratios.append(peer["process_seconds"] / mine["process_seconds"])
        checks = sum(len(trial["scores"]) for trial in mine["trials"])
        print(
            f"  canter {mine['process_seconds']:.1f} s, {checks} checks, winner "
            f"{mine['best']['mean']:.0f}; sb3 {peer['process_seconds']:.0f} s, "
            f"{peer['checks']} checks, winner {peer['mean']:.0f}",
            flush=True,
        )
    summarise(ratios)


def call_seconds(method: str, env: str) -> dict[str, float]:
    import gymnasium

    import canter

    simulator = gymnasium.make(env)
    spaces = simulator.observation_space, simulator.action_space
    policy, (obs, _) = canter.Trainer(method, *spaces).policy, simulator.reset(seed=0)
    return {"seconds": min(timeit.repeat(lambda: policy(obs), number=2000, repeat=5)) / 2000}


def calls(python: Path, pairs: int) -> None:
    for task in ("ppo CartPole-v1", "dqn CartPole-v1", "sac Pendulum-v1"):
        found = []
        for _ in range(pairs):
            with tempfile.TemporaryDirectory() as folder:
                mine = process([sys.executable, Path(__file__).absolute(), "--job", task], folder)
            found.append((mine["seconds"], theirs(python, f"sb3_predict {task}")["seconds"]))
        ours, peer = (1e6 * statistics.median(side) for side in zip(*found, strict=True))
        print(f"  {task}: canter {ours:.1f} µs, sb3 {peer:.1f} µs")
        summarise([peer / mine for mine, peer in found])


def reports(_: Path, pairs: int) -> None:
    """In a warm process and with no clip, since a fixed cost would flatter the ratio."""
    import canter

    def seconds(runs: Any) -> float:
        start = time.perf_counter()
        canter.report(runs, out=Path(folder, "report.html"), clips=False)
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        run = canter.train("ppo", "CartPole-v1", out=Path(folder, "run"), progress=False)
        for name, seeds in (("groups of 5 seeds", 5), ("a group for each run", 1)):
            copies = [shutil.copytree(run.path, Path(folder, f"{seeds}-{n}")) for n in range(100)]
            for number, copy in enumerate(copies):
                settings = json.loads((copy / "run.json").read_text())
                settings["options"]["seed"], settings["agent"]["epochs"] = (
                    number,
                    1 + number // seeds,
                )
                (copy / "run.json").write_text(json.dumps(settings))
            seconds(copies[:10])
            found = [(seconds(copies[:10]), seconds(copies)) for _ in range(pairs)]
            few, many = map(statistics.median, zip(*found, strict=True))
            print(f"  {name}: {few:.2f} s for 10 runs, {many:.2f} s for 100")
            summarise([many / few for few, many in found])


ROWS = {"overhead": overhead, "search": search, "call": calls, "report": reports}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:  # canter's side of a pair
        print(json.dumps(call_seconds(*sys.argv[2].split())))
    else:
        main(ROWS, __doc__)
