"""Offline updates against d3rlpy, loading, and a log beyond memory. See docs/benchmarks.md.

d3rlpy pins its own Gymnasium, so pass --peers a Python that has it alone.
"""

import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from speed import job, main, ours, summarise, theirs
from tasks import logged_steps
from twins import flags, product_share  # noqa: F401 (a job)

EQUAL = "hidden=256,256 batch_size=256 n_step=1 normalize=no"
# The method, whether its actions are discrete, and the updates that are timed.
UPDATES = {
    "bc": ("bc", False, 3000),
    "discrete-bc": ("bc", True, 3000),
    "bcq": ("bcq", True, 1500),
    "discrete-cql": ("cql", True, 2000),
    "cql": ("cql samples=15", False, 100),
    "iql": ("iql", False, 1000),
    "td3bc": ("td3bc", False, 1500),
    "marwil": ("marwil", False, 2000),  # which d3rlpy lacks
}
CAP, EPISODE = 1.0, 100  # gigabytes; steps


def updates(name: str) -> Callable[[Path, int], None]:
    method, discrete, steps = UPDATES[name]

    def compare(python: Path, pairs: int) -> None:
        with tempfile.TemporaryDirectory() as folder:
            np.savez(file := Path(folder, "log.npz"), **logged_steps(discrete))
            line, ratios = f"{method} {EQUAL} data={file} steps={steps} log_every={steps // 2}", []
            for _ in range(pairs * (name != "marwil")):
                mine = ours(flags(line))["steps_per_second"]
                peer = theirs(python, f"d3rlpy_updates {name} {steps // 6}")["steps_per_second"]
                print(f"  canter {mine:,.1f} updates/s, d3rlpy {peer:,.1f}", flush=True)
                ratios.append(mine / peer)
            if ratios:
                summarise(ratios)
            if not ratios or statistics.median(ratios) < 3:
                share = job(f"product_share {line.replace(' ', ' none ', 1)}")["share"]
                print(f"    matrix products take {share:.0%}")

    return compare


def write(path: str, rows: str, width: str, layout: str) -> dict[str, float]:
    """Random numbers, which do not compress. A step's reward is its number in the log.

    The `layout` is `lists`, `columns`, or `mixed`: lists, with 100 episodes under way at once.
    """
    import pyarrow as pa
    import pyarrow.parquet as pq

    random, size, part = np.random.default_rng(0), int(width), 1000 * EPISODE
    writer = None
    for start in range(0, int(rows), part):
        row = np.arange(part)
        row = row.reshape(-1, 100, EPISODE).swapaxes(1, 2).ravel() if layout == "mixed" else row
        frames, step = random.random((part + 1, size), np.float32), row % EPISODE
        table: dict[str, Any] = {"episode": (start + row) // EPISODE, "step": step}
        for name, x in (("obs", frames[row]), ("next_obs", frames[row + 1])):
            if layout == "columns":
                table |= {f"{name}_{i}": x[:, i] for i in range(size)}
            else:
                table[name] = pa.FixedSizeListArray.from_arrays(x.ravel(), size)
        table |= {"action": random.integers(2, size=part), "reward": start + row}
        table |= {"terminated": step < 0, "truncated": step == EPISODE - 1}
        batch = pa.table(table | {"action_prob": np.full(part, 0.5)})
        writer = writer or pq.ParquetWriter(path, batch.schema)
        writer.write_table(batch)
    writer.close()
    return {"gigabytes": Path(path).stat().st_size / 1e9}


def load(path: str) -> dict[str, float]:
    import canter

    read, start = canter.read_log, time.perf_counter()
    return {"rows_per_second": len(read(path)) / (time.perf_counter() - start)}


def loading(_: Path, runs: int) -> None:
    for width, layout in [(4, "lists"), (17, "lists"), (17, "columns"), (17, "mixed")]:
        with tempfile.TemporaryDirectory() as folder:
            job(f"write log.parquet 3000000 {width} {layout}", folder)
            rates = [job("load log.parquet", folder)["rows_per_second"] for _ in range(runs)]
        shown = ", ".join(f"{rate / 1e6:.2f}" for rate in sorted(rates))
        print(f"  {width} numbers, as {layout}: {shown} million rows/s", flush=True)


def peak() -> dict[str, float]:
    return {"gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9}


def one_pass(rows: str) -> dict[str, float]:
    """Cloning, which ticks off each step that it is given."""
    import jax.numpy as jnp

    import canter
    from canter.io.folder import Folder

    class Ticking(canter.BC):
        def init(self, model: Any) -> Any:
            return super().init(model), jnp.zeros(int(rows), bool)

        def update(self, model: Any, state: Any, batch: Any, key: Any, clock: Any) -> Any:
            model, optimizer, metrics = super().update(model, state[0], batch, key, clock)
            return model, (optimizer, state[1].at[batch.reward.astype(int)].set(True)), metrics

    steps = round(1.02 * int(rows) / 256)
    run = canter.train(Ticking(), data="log.parquet", validation=0, steps=steps, out="run")
    measured, kept = peak(), Folder(run.path).checkpoints
    return measured | {"seen": float(kept.read(kept.path(steps)).arrays["state.learner.1"].mean())}


def judge() -> dict[str, float]:
    import canter

    policy = canter.load("run", method=type("Ticking", (canter.BC,), {}))
    found = canter.ope(policy, "log.parquet", deterministic=False)
    return peak() | {"episodes": found.episodes, "told": sum(map(bool, found.estimates.values()))}


def memory(_: Path, __: int) -> None:
    rows = round(CAP * 10**7)
    with tempfile.TemporaryDirectory() as folder:
        size = job(f"write log.parquet {rows} 128 mixed", folder)["gigabytes"]
        print(f"  {rows:,} rows out of order, {size:.1f} GB, under a cap of {CAP} GB", flush=True)
        for line in (f"one_pass {rows}", "judge"):
            print(f"  {line.split()[0]}: {job(line, folder)}", flush=True)


if __name__ == "__main__":
    main(
        {name: updates(name) for name in UPDATES} | {"loading": loading, "memory": memory}, __doc__
    )
