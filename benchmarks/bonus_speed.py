"""How fast are exploration bonuses? See docs/benchmarks.md.

RLeXplore needs an older Gymnasium than canter's other peers, and so an environment of its own:
pip install rllte-core gymnasium==0.29.1 'numpy<2'. Give its Python as --peers.
"""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from speed import main, rates, summarise

EQUAL = "ppo CartPole-v1 --preset no --backend gymnasium --num-envs 4 --rollout 128 --epochs 4"
EQUAL += " --minibatches 4 --hidden 64,64 --steps 200000"
BONUSES = {
    "CartPole-v1": ["rnd", "forward", "disagreement", "vdm", "ex2"],
    "CoinRun-v0": ["rnd", "forward", "ficm"],
}
LANES, ROLLOUT = 16, 128


def networks_alone(bonus: Any, spec: Any) -> float:
    """Seconds for what a bonus's networks compute from one rollout, and for nothing else."""
    import jax
    import jax.numpy as jnp
    import optax

    from canter.addons.bonus import Steps
    from canter.core.device import Program
    from canter.nets.features import action_vector

    key, size, adam = jax.random.key(0), LANES * ROLLOUT, optax.flatten(optax.adam(1e-3))
    own, action = bonus.first_carry(spec, LANES, key)["curiosity"], spec.actions.zeros(size)
    kept = jax.tree.map(jnp.ones_like, own.kept)

    def loss(networks: Any, steps: Steps) -> Any:
        return bonus.loss(networks[0], kept, steps, key) + (networks[1](steps.code) ** 2).mean()

    def descend(carry: Any, steps: Steps) -> Any:
        change, state = adam.update(jax.grad(loss)(carry[0], steps), carry[1])
        return (optax.apply_updates(carry[0], change), state), None

    def work(features: Any, carry: Any, kept: Any, obs: Any, after: Any, action: Any) -> Any:
        codes, (model, critic) = (features(obs), features(after)), carry[0]
        steps = Steps(obs, after, *codes, action, action_vector(spec, action))
        found = bonus.surprise(model, kept, steps, key), critic(codes[0]), critic(codes[1])
        parts = jax.tree.map(lambda x: x.reshape(8, size // 8, *x.shape[1:]), steps)
        for _ in range(bonus.epochs):
            carry = jax.lax.scan(descend, carry, parts)[0]
        return found, carry

    given = own.features, (own.networks, adam.init(own.networks)), kept
    given, times = jax.device_put((*given, spec.obs.zeros(size), spec.obs.zeros(size), action)), []
    compiled = Program(work, jax.devices()[0], *given).compile().result()
    while len(times) < 4 or sum(times[1:]) < 2:
        start = time.perf_counter()
        jax.block_until_ready(compiled(*given))
        times.append(time.perf_counter() - start)
    return statistics.mean(times[1:])


def added(env: str, name: str) -> dict[str, float]:
    """What a bonus adds to each round of a fused run, of a method that itself costs little."""
    import canter
    from canter.catalogue import ADDONS

    def seconds(addons: list[str]) -> tuple[float, Any]:
        rounds = 6 if "Coin" in env else 100
        how = {"num_envs": LANES, "steps": rounds * LANES * ROLLOUT, "eval_every": 0}
        how |= {"log_every": how["steps"], "checkpoint_every": how["steps"], "progress": False}
        with tempfile.TemporaryDirectory() as out:
            run = canter.train(canter.A2C(rollout=ROLLOUT), env, addons=addons, out=out, **how)
            return LANES * ROLLOUT / run.metrics[-1]["steps_per_second"], run.policy.spec

    (plain, spec), (curious, _) = seconds([]), seconds([name])
    return {"added": curious - plain, "networks": networks_alone(ADDONS[name](), spec)}


def cost(env: str, _: Path, pairs: int) -> None:
    for name in BONUSES[env]:
        found = [added(env, name) for _ in range(pairs)]
        more, own = (1000 * statistics.median(x[k] for x in found) for k in ("added", "networks"))
        print(f"  {name} adds {more:.1f} ms, and its networks take {own:.1f} ms")
        summarise([x["added"] / x["networks"] for x in found])


ROWS = {
    "rnd": rates(f"{EQUAL} --with rnd(size=128,width=128)", "rlexplore RND"),
    "forward": rates(
        f"{EQUAL} --with forward(features=inverse,size=128,width=256)", "rlexplore ICM"
    ),
    "cost": partial(cost, "CartPole-v1"),
    "cost-pixels": partial(cost, "CoinRun-v0"),
}

if __name__ == "__main__":
    main(ROWS, __doc__)
