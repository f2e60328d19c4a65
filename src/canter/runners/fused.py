"""The fused runner: a JAX environment and a method in one compiled program."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from canter.core.device import Program
from canter.core.env import Env
from canter.core.errors import SettingError
from canter.core.interrupts import Interrupts
from canter.core.policy import Policy
from canter.core.trees import filled, named
from canter.ops.pooling import Peers, among
from canter.runners.engine import Engine, State, Tally, seed_table
from canter.runners.lanes import (
    Episodes,
    Lanes,
    collect,
    count_episodes,
    fault_error,
    first_fault,
    first_lanes,
    restart,
)
from canter.runners.runner import (
    Arrays,
    Runner,
    device_for,
    episode_metrics,
    require_fit,
    require_room,
    size_in_bytes,
)


class Carry(NamedTuple):
    state: State
    lanes: Lanes
    episodes: Episodes


class FusedRunner(Runner):
    """Several seeds are a `vmap` of one. The number of iterations in a call is not compiled in.

    Several devices each have a part of the lanes and of every batch, and a copy of all else. It is
    still one program, which the compiler splits, so it computes what one device would.
    """

    name = "fused"
    _leaves: list[Any]

    def __init__(
        self,
        engine: Engine,
        env: Env,
        seeds: Sequence[int],
        device: str,
        interrupts: Interrupts,
        programs: dict[Any, Any] | None = None,
        devices: int = 1,
    ) -> None:
        self._programs = {} if programs is None else programs
        self.engine, self._env, self._seed_list, self._interrupts = engine, env, seeds, interrupts
        self.device = device_for(engine, device, engine.lanes * len(seeds))
        self._mesh = _mesh(self.device, devices, engine.lanes) if devices > 1 else None
        self._lead = (len(seeds),) if len(seeds) > 1 else ()
        self._seeds = np.stack([seed_table(seed) for seed in seeds]).reshape(*self._lead, -1, 2)
        self._tally = self.engine.empty_tally(*self._lead)
        # The method's floats are arguments, so that runs which differ in them share a program.
        self._knobs = [np.float32(x) for x in jax.tree.leaves((engine.agent, engine.total_steps))]

    @property
    def state(self) -> State:
        return jax.tree.unflatten(self._structure, self._leaves).state

    @state.setter
    def state(self, state: State) -> None:
        self._place((leaves := jax.tree.leaves(state)) + self._leaves[len(leaves) :])

    def start(self, weights: Arrays) -> None:
        first = self._trace_begin(weights)
        # Some floats shape the first state, so that program is shared only if it is the same.
        known, make = self._programs.get("begin", (None, None))
        if known != (new := first.fingerprint()):
            make = first.compile(optimise=size_in_bytes(first.shapes) > 2**24)
            self._programs["begin"] = new, make
        self._compile(first.shapes)
        self._place(jax.tree.leaves(make.result()(self._seeds, weights)))

    def restore(self, members: Sequence[Arrays], iteration: int) -> None:
        shapes = self._trace_begin({}).shapes
        one = jax.tree.map(lambda x: x.update(shape=x.shape[len(self._lead) :]), shapes)
        for arrays in members:
            require_fit(named(one), arrays)
        self._compile(shapes)
        stacked = (
            {k: np.stack([m[k] for m in members]) for k in members[0]} if self._lead else members[0]
        )
        self._place(jax.tree.leaves(filled(shapes, stacked)))
        self.iteration = iteration

    def advance(self, iterations: int) -> None:
        span = np.array([self.iteration, self.iteration + iterations], np.int32)
        with self._interrupts:
            self.intact = False
            self._leaves, self._tally, faults = self._run(
                self._leaves, self._tally, self._seeds, self._knobs, span
            )
            for iteration, fault in np.asarray(faults).reshape(-1, 2).tolist():
                if fault >= 0:
                    raise fault_error(self.engine, iteration, fault)
            self.iteration += iterations
            self.intact = True

    def metrics(self) -> list[dict[str, float]]:
        tally, self._tally = self._tally, self.engine.empty_tally(*self._lead)
        return [
            self._episodes(member) | self.engine.read(self._one(tally, member))
            for member in range(len(self._seed_list))
        ]

    def recent_return(self) -> float | None:
        found = [self._episodes(m).get("return_mean") for m in range(len(self._seed_list))]
        means = [mean for mean in found if mean is not None]
        return float(np.mean(means)) if means else None

    def arrays(self, member: int) -> dict[str, Any]:
        return dict(zip(self._names, self._one(self._leaves, member), strict=True))

    def policy(self, member: int) -> Policy:
        policy = self._one(self.state.policy, member)
        return Policy(policy, self.engine.spec, self._seed_list[member])

    def _place(self, leaves: list[Any]) -> None:
        self._leaves = jax.device_put(leaves, self._layout or self.device)

    def _one(self, tree: Any, member: int) -> Any:
        return jax.tree.map(lambda x: np.asarray(x)[member, ...], tree) if self._lead else tree

    def _episodes(self, member: int) -> dict[str, float]:
        _, recent, count = map(np.array, self._one(self._leaves[-len(Episodes._fields) :], member))
        return episode_metrics(recent[:count], int(count))

    def _over_seeds(self, function: Any, axes: Any) -> Any:
        return jax.vmap(function, axes) if self._lead else function

    def _trace_begin(self, weights: Arrays) -> Program:
        def first(seeds: Array, weights: Arrays) -> Carry:
            state = self.engine.init(seeds, weights)
            return Carry(state, *first_lanes(self.engine, self._env, seeds, state))

        program = Program(self._over_seeds(first, (0, None)), self.device, self._seeds, weights)
        require_room(self.engine, program.shapes.state, self.device, len(self._seed_list))
        return program

    def _shardings(self, mesh: Mesh, leaves: list[Any]) -> list[NamedSharding]:
        """JAX never hands an empty array back split."""
        split, whole = PartitionSpec(*[None] * len(self._lead), mesh.axis_names), PartitionSpec()
        return [
            NamedSharding(mesh, split if name.startswith("lanes.") and x.size else whole)
            for name, x in zip(self._names, leaves, strict=True)
        ]

    def _compile(self, shapes: Carry) -> None:
        leaves, self._structure = jax.tree.flatten(shapes)
        self._names = list(named(shapes))
        self._layout = self._shardings(self._mesh, leaves) if self._mesh else None
        if self._layout:
            leaves = [x.update(sharding=s) for x, s in zip(leaves, self._layout, strict=True)]
        layout = jax.tree.structure((self.engine.agent, self.engine.total_steps))

        def run(leaves: Any, tally: Tally, seeds: Array, knobs: Any, span: Array) -> Any:
            agent, total_steps = jax.tree.unflatten(layout, knobs)
            engine = replace(self.engine, agent=agent, total_steps=total_steps)

            def iterate(iteration: Array, loop: Any) -> Any:
                (state, lanes, episodes), tally, fault = loop
                actor = engine.actor(state)
                lanes, rollout = collect(engine, self._env, actor, lanes, seeds, iteration)
                found = jnp.stack([iteration, first_fault(engine, rollout)])
                state, tally = engine.learn(state, tally, rollout, seeds, iteration)
                episodes, lanes = count_episodes(episodes, lanes, rollout)
                if (wanted := agent.restarts(state.learner)) is not None:
                    lanes = restart(engine, self._env, lanes, wanted, seeds, iteration)
                carry = Carry(state, lanes, episodes)
                return carry, tally, jnp.where(fault[1] < 0, found, fault)

            loop = jax.tree.unflatten(self._structure, leaves), tally, jnp.array([0, -1], jnp.int32)
            carry, tally, fault = jax.lax.fori_loop(span[0], span[1], iterate, loop)
            return jax.tree.leaves(carry), tally, fault

        def run_all(*args: Any) -> Any:
            with among(Peers(mesh=self._mesh)):
                results = self._over_seeds(run, (0, 0, 0, None, None))(*args)
            if not self._mesh:
                return results
            whole = NamedSharding(self._mesh, PartitionSpec())
            return jax.lax.with_sharding_constraint(results, (self._layout, whole, whole))

        args = leaves, self._tally, self._seeds, self._knobs, np.zeros(2, np.int32)
        engine = self.engine
        if engine.debug_nans:  # an environment's own state may well hold an infinity
            private = [i for i, name in enumerate(self._names) if name.startswith("lanes.env")]
            self._run = Program(run_all, self.device, *args).watched(private)
            return
        kind = id(self._env), layout, engine.schedule, self._structure, tuple(leaves), self.device
        if kind not in self._programs:
            compiled = Program(run_all, self.device, *args, donate=0).compile().result()
            self._programs[kind] = compiled, engine.names, self._env  # which keeps its id taken
        self._run, names, _ = self._programs[kind]
        engine.names.update(names)


def _mesh(first: Any, count: int, lanes: int) -> Mesh:
    """`count` devices of one kind, from the `first` on."""
    found = jax.devices(first.platform)
    found = found[found.index(first) :]
    if count > len(found):
        raise SettingError(
            f"devices={count}, but JAX finds {len(found)} from {first.platform}:{first.id} on. "
            "Ask for fewer, or choose another kind with device."
        )
    if lanes % count:
        raise SettingError(f"devices={count} must divide num_envs ({lanes}). Change either.")
    return Mesh(np.array(found[:count]), ("lanes",))
