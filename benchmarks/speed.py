"""canter against its peers, side by side. See docs/benchmarks.md.

Each pair runs one side and then the other, each in a fresh process with a cold compilation cache.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

HERE = Path(__file__).absolute().parent
EQUAL_PPO = (
    "ppo CartPole-v1 --preset no --num-envs 4 --rollout 128 --epochs 4 --minibatches 4 "
    "--learning-rate 2.5e-4 --entropy-weight 0.01"
)
GPU_PPO = (
    "ppo CartPole-v1 --preset no --device gpu --num-envs 32768 --rollout 128 --epochs 4 "
    "--minibatches 4 --learning-rate 2e-3 --with normalize_reward --steps 2e9"
)
SMALL_PPO = "ppo CartPole-v1 --preset no --rollout 128 --epochs 4 --minibatches 4"
SMALL_SAC = "sac Pendulum-v1 --preset no --warmup 1 --steps 600"
# On either side of the limits of `device=auto`.
EITHER_DEVICE = [
    f"{line} --log-every 1e9 --checkpoint-every 1e9"
    for line in (
        *(f"{SMALL_PPO} --num-envs {n} --steps 262144" for n in (4, 16, 64, 256)),
        *(f"{SMALL_PPO} --backend gymnasium --hidden {n},{n} --steps 8192" for n in (64, 256)),
        *(f"{SMALL_SAC} --hidden {n},{n}" for n in (64, 128)),
        *(f"{SMALL_SAC} --backend gymnasium --hidden {n},{n}" for n in (64, 128, 256)),
    )
]


def install_peers() -> Path:
    """An environment for the peers, with this Python and this JAX."""
    python = HERE.parent / ".venv-peers/bin/python"
    subprocess.run([sys.executable, "-m", "venv", python.parent.parent], check=True)
    install = [python, "-m", "pip", "install", "--quiet"]
    peers = [
        "stable-baselines3",
        "sb3-contrib",
        "gymnasium[mujoco]",
        "rejax",
        "gymnax==0.0.9",
        "tfp-nightly",
        "tqdm",
        "rich",
        "envpool",
        "optuna",
    ]
    subprocess.run([*install, *peers, f"jax=={version('jax')}"], check=True)
    subprocess.run([*install, "--no-deps", "sbx-rl>=0.28"], check=True)  # it would hold JAX back
    return python


def process(command: list[Any], folder: str, timeout: float | None = None) -> dict[str, Any]:
    """The JSON that a command prints last, and how long the whole process took."""
    env, start = os.environ | {"XDG_CACHE_HOME": folder}, time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, timeout=timeout)
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(done.stderr.decode())
    return json.loads(done.stdout.splitlines()[-1]) | {"process_seconds": seconds}


def ours(line: str, scoring: str | None = None) -> dict[str, Any]:
    """Train, and then if there are flags for `scoring`, evaluate with them."""
    canter = [sys.executable, "-m", "canter"]
    with tempfile.TemporaryDirectory() as folder:
        result = process([*canter, "train", *line.split(), "--out", "run", "--json"], folder)
        if scoring:
            result["eval"] = process([*canter, "eval", "run", *scoring.split(), "--json"], folder)
    return result


def job(line: str, folder: str | None = None) -> dict[str, Any]:
    """Run a function of the script at hand in a fresh process, as canter's side of a pair."""
    with tempfile.TemporaryDirectory() as fresh:
        return process(
            [sys.executable, Path(sys.argv[0]).absolute(), "--job", line], folder or fresh
        )


def theirs(python: Path, peer_job: str, timeout: float | None = None) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        return process([python, HERE / "peer_jobs.py", *peer_job.split()], folder, timeout)


def rates(line: str, peer_job: str) -> Callable[[Path, int], None]:
    def compare(python: Path, pairs: int) -> None:
        found = []
        for _ in range(pairs):
            found.append(
                (ours(line)["steps_per_second"], theirs(python, peer_job)["steps_per_second"])
            )
            print(
                f"  canter {found[-1][0]:,.0f} steps/s, {peer_job} {found[-1][1]:,.0f}", flush=True
            )
        summarise([mine / peer for mine, peer in found])

    return compare


def whole_process(line: str, task: str) -> Callable[[Path, int], None]:
    def compare(python: Path, pairs: int) -> None:
        library, ratios = "sbx", []
        for seed in range(100, 100 + pairs):
            mine = ours(f"{line} --seed {seed}", "--backend gymnasium")
            seconds = theirs(python, f"zoo {library} {task}")["process_seconds"]
            if not ratios:  # the first pair finds the faster peer
                try:
                    seconds = theirs(python, f"zoo sb3 {task}", seconds)["process_seconds"]
                    library = "sb3"
                except subprocess.TimeoutExpired:
                    pass
            ratios.append(seconds / mine["process_seconds"])
            print(
                f"  canter {mine['process_seconds']:.1f} s ({mine['compile_seconds']:.1f} s "
                f"compiling), scoring {mine['eval']['mean']:.0f}; {library} {seconds:.1f} s",
                flush=True,
            )
        summarise(ratios)

    return compare


def summarise(ratios: list[float]) -> None:
    print(f"  median {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


def gpu(_: Path, pairs: int) -> None:
    for seed in range(100, 100 + pairs):
        result = ours(f"{GPU_PPO} --seed {seed}", "--backend gymnasium")
        print(f"  {result['steps_per_second']:,.0f} steps/s, scoring {result['eval']['mean']:.0f}")


def gpu_or_cpu(_: Path, runs: int) -> None:
    for line in EITHER_DEVICE:
        print(f"  {line}")
        for device in ("cpu", "gpu"):
            found = [ours(f"{line} --device {device}")["steps_per_second"] for _ in range(runs)]
            print(f"    {device}: {statistics.median(found):,.0f} steps/s", flush=True)


ROWS = {
    "fused-ppo": rates(f"{EQUAL_PPO} --steps 4194304", "rejax_ppo"),
    "host-ppo": rates(f"{EQUAL_PPO} --backend gymnasium --steps 204800", "sb3_ppo"),
    "host-sac": rates(
        "sac Pendulum-v1 --preset no --backend gymnasium --warmup 1 --steps 3000", "sbx_sac"
    ),
    "cartpole": whole_process("ppo CartPole-v1", "cartpole"),
    "pendulum": whole_process("sac Pendulum-v1", "pendulum"),
    "gpu": gpu,
    "gpu-or-cpu": gpu_or_cpu,
}


def main(rows: dict[str, Callable[[Path, int], None]], about: str) -> None:
    if sys.argv[1:2] == ["--job"]:
        name, *words = sys.argv[2].split()
        return print(json.dumps(getattr(sys.modules["__main__"], name)(*words)))
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(rows)}; by default all but gpu*")
    parser.add_argument("--pairs", type=int, default=3)
    parser.add_argument("--peers", type=Path, help="a Python that has the peers already")
    args = parser.parse_args()
    chosen = args.rows or [row for row in rows if not row.startswith("gpu")]
    alone = all(row.startswith("gpu") for row in chosen)
    peers = (args.peers or (Path() if alone else install_peers())).absolute()
    print(f"Python {sys.version.split()[0]}, JAX {version('jax')}, {os.cpu_count()} cores")
    for row in chosen:
        print(row, flush=True)
        rows[row](peers, args.pairs)


if __name__ == "__main__":
    main(ROWS, __doc__)
