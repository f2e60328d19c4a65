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

from speed import job, main, process, summarise, theirs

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
    """The loop's own clock on its logging and checkpoints, as a share of the whole run."""
    for line in DEFAULT_RUNS:
        found: dict[str, list[dict[str, float]]] = {"cold": [], "warm": []}
        for _run in range(runs):
            with tempfile.TemporaryDirectory() as folder:
                for cache in found.values():
                    cache.append(job(f"kept_run {line}", folder))
        for name, each in found.items():
            share, with_writer, training = (
                statistics.median(sum(run[part] for part in parts) / run[whole] for run in each)
                for parts, whole in (
                    (["waiting"], "seconds"),
                    (["waiting", "writer"], "seconds"),
                    (["waiting"], "training"),
                )
            )
            print(
                f"  {line}, {name}: {share:.1%} of {each[-1]['seconds']:.1f} s ({with_writer:.1%} "
                f"with the writer's CPU time; {training:.1%} of training alone)",
                flush=True,
            )


def kept_run(*words: str) -> dict[str, float]:
    """A run, with every second that it spends in the calls that log and save."""
    from canter.cli.main import main as canter
    from canter.io.folder import Folder
    from canter.loop import Loop

    spent, save, finish = {"writer": 0.0}, Folder.save, Loop._finish

    def timed_save(*args: Any) -> None:
        began = time.thread_time()
        save(*args)
        spent["writer"] += time.thread_time() - began

    def timed_finish(loop: Loop, *args: Any) -> None:
        finish(loop, *args)
        times = loop._watch.spent
        spent["waiting"], spent["training"] = times["logging"] + times["saving"], times["training"]
        spent["seconds"] = loop.runs[0].seconds

    Folder.save, Loop._finish = timed_save, timed_finish
    canter(["train", *words])
    return spent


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
                mine = job(f"call_seconds {task}", folder)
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
    main(ROWS, __doc__)
