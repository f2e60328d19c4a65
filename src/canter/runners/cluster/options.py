"""The settings that spread a run over processes."""

from typing import Annotated

from canter.core.settings import FIXED, Count, Natural, Positive, Settings, Weight


class ClusterOptions(Settings):
    actors: Annotated[Count | None, FIXED] = None  # processes that play, on Ray
    address: str | None = None  # of a Ray cluster; by default, a private one on this machine
    learners: Annotated[Count, FIXED] = 1
    shards: Count | None = None  # of a replay; by default 1
    eval_workers: Natural | None = None  # by default 1, if there is evaluation
    max_lag: Natural | None = None  # updates between a rollout's policy and the one it trains
    actors_per_update: Annotated[Count | None, FIXED] = None
    queue_size: Count = 2  # rollouts that an actor may be ahead
    actor_cpus: Weight = 1.0
    actor_gpus: Weight = 0.0
    learner_cpus: Weight = 1.0
    learner_gpus: Weight | None = None  # by default 1, where `device` is a GPU
    shard_cpus: Weight = 1.0
    shard_gpus: Weight = 0.0
    pin_cores: bool = False
    start_timeout: Positive = 600.0  # seconds to wait for room on a cluster
