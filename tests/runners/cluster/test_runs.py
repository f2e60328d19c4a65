"""Whole runs on Ray. Each starts several processes, so most run on request."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest

import canter
from canter.io.folder import Folder
from canter.presets import preset_for
from canter.runners.cluster.connection import connected, import_ray, privately
from tests.addons.test_auxiliary import FACTS, Clockwork
from tests.runners.cluster.helpers import last_checkpoint, survivors, titled, train_with
from tests.spy import train, weights
from tests.tasks import Counter, Faulty, Licensed, Reach
from tests.test_conformance import LONGER, METHODS, probe_kwargs, score, small

slow = pytest.mark.slow
TINY = canter.PPO(hidden=(), rollout=8, epochs=1, minibatches=1)


def start(line, *before):
    """A command that has begun to train."""
    command = [*before, sys.executable, "-m", "canter", *line.split(), "--out", "run", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = psutil.Popen(command, start_new_session=True, **pipes)
    while not (Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").stat().st_size):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.1)
    return process


def isolation():
    """A network with nothing but loopback, where this user may make one."""
    words = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    works = shutil.which("unshare") and not subprocess.run([*words, "true"]).returncode
    return words if works else []


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_local_run_stays_on_loopback_and_ctrl_c_stops_every_process():
    calls = "trace=bind,connect,sendto,sendmmsg"
    tracing = ["strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-e", calls, "-o", "calls"]
    line = "train a2c tests.tasks:Licensed --set env.ledger=ledger --actors 2 --steps 1e9"
    tracer = start(f"{line} --log-every 500", *isolation(), *tracing)
    (driver,), family = tracer.children(), tracer.children(recursive=True)
    assert len(titled("actor", driver)) == 2 and len(titled("learner", driver)) == 1

    os.killpg(tracer.pid, signal.SIGINT)  # as a terminal does
    output, errors = tracer.communicate(timeout=60)
    result = json.loads(output)
    assert (result["runner"], result["interrupted"]) == ("ray", True), errors
    assert result["steps"] >= 500
    assert last_checkpoint()["episodes.count"] >= 90 and "Traceback" not in errors
    assert re.search(r"queue 2.0, lag 0.0, .*actors [\d,]+ steps/s and \d+% idle", errors)
    assert not survivors(family)
    taken = np.cumsum(np.loadtxt("ledger"))
    assert taken.max() == 2 and taken[-1] == 0

    lines = [line for line in Path("calls").read_text().splitlines() if "AF_INET" in line]
    assert any("bind(" in line for line in lines) and any("connect(" in line for line in lines)
    for line in lines:
        assert re.search(r'"(127\.0\.0\.1|::1|::ffff:127\.0\.0\.1)"', line), line
        assert "htons(53)" not in line


@slow
def test_a_private_ray_answers_only_to_its_own_token():
    def asks(**variables):
        code = f"import ray; ray._raylet.GcsClient(address={address!r}).get_all_node_info(3)"
        how = {"env": os.environ | variables, "capture_output": True}
        return subprocess.run([sys.executable, "-c", code], **how).returncode == 0

    with connected(None, 1):
        address = import_ray().get_runtime_context().gcs_address
        token = import_ray()._raylet.AuthenticationTokenLoader.instance().get_raw_token()
        assert asks(RAY_AUTH_TOKEN=token)
        assert not asks(RAY_AUTH_TOKEN="wrong") and not asks(RAY_AUTH_MODE="disabled")


@pytest.mark.parametrize(
    "agent",
    [
        canter.PPO(epochs=2, minibatches=1),
        pytest.param(canter.TRPO(epochs=2, minibatches=1, cg_steps=4), marks=slow),
    ],
    ids=["ppo", "trpo"],
)
@slow
def test_two_learners_train_as_one_does_and_a_run_in_step_repeats(agent):
    agent = agent.replace(hidden=(8,), rollout=32, optimizer="sgd", learning_rate=0.03)
    settings = {"actors": 2, "num_envs": 4, "steps": 512, "addons": ["normalize_obs"]}
    one, again, two = (train(agent, "CartPole-v1", learners=n, **settings) for n in (1, 1, 2))
    np.testing.assert_array_equal(weights(one.policy), weights(again.policy))
    np.testing.assert_allclose(weights(two.policy), weights(one.policy), atol=1e-4, rtol=1e-4)
    assert two.metrics[-1]["value_loss"] == pytest.approx(one.metrics[-1]["value_loss"], rel=1e-3)


@slow
def test_a_killed_learner_stops_the_run_and_it_resumes_and_is_scored_by_a_worker(run):
    settings = {"actors": 2, "learners": 2, "num_envs": 8, "steps": 4096, "eval_every": 1024}
    agent = small("impala", learning_rate=0.02)
    with pytest.raises(canter.ProcessError, match=r"Learner \d died.*canter resume"):
        train_with({0.4: lambda: titled("learner")[0].kill()}, agent, "ProbeMatch-v0", **settings)
    assert not survivors(titled(""))

    result, rows = run("resume run"), Folder(Path("run")).read_metrics()
    assert (result["steps"], result["runner"]) == (4096, "ray") and result["eval_return"] > 0.9
    assert 0 < max(row["lag_max"] for row in rows) <= 4 and "evaluator_idle" in rows[-1]
    scores = [row["eval_return"] for row in rows if "eval_return" in row]
    assert score("impala", canter.load("run", best=True), "Match").mean > 0.9 and len(scores) >= 3


def test_a_killed_actor_and_shard_are_replaced_and_no_end_is_invented(caplog):
    def kill(role):
        return lambda: titled(role)[0].kill()

    agent = small("apex", buffer_size=40_000, updates_per_step=0.02, target_every=5, n_step=1)
    settings = {"actors": 2, "steps": 30_000, "env_kwargs": {"length": 50}}
    rows = train_with({0.2: kill("shard"), 0.5: kill("actor")}, agent, Counter, **settings)
    assert re.search(r"Shard 0 died, with its [\d,]+ steps. Replacing it", caplog.text)
    assert re.search(r"Actor \d died, with its 1 unfinished episodes", caplog.text)
    assert rows[-1]["restarts"] == 2 and rows[-1]["lost_steps"] >= 6000
    assert rows[-1]["samples_per_insert"] == pytest.approx(0.02 * 64, rel=0.1)
    assert {row["return_mean"] for row in rows if row["episodes"]} == {50 * 51 / 2}

    held = last_checkpoint()
    assert 5000 < rows[-1]["replay_steps"] <= 24_000
    for actor in range(2):
        ring = {n.partition("replay.")[2]: x for n, x in held.items() if f"shards.{actor}." in n}
        seen, after = (ring["frames.obs"][ring["frame"][:, 0] + n, 0, 0] for n in (0, 1))
        assert not ring["steps.terminated"].any()
        np.testing.assert_array_equal(after, seen + 1)
        np.testing.assert_array_equal(ring["steps.reward"][:, 0], after)
        np.testing.assert_array_equal(ring["steps.truncated"][:, 0], after == 50)


def test_a_fault_that_repeats_stops_the_run_with_the_users_traceback(capfd):
    from canter.cli.main import main

    line = "train a2c tests.tasks:Faulty --actors 1 --hidden [] --out run"
    assert main(line.split()) == 1
    errors = capfd.readouterr().err
    assert 'raise RuntimeError("the boiler burst")' in errors
    assert re.search(r"canter: In actor 0: .* failed 3 times in a row", errors)


@slow
@pytest.mark.parametrize("name", METHODS)
def test_every_method_learns_on_ray(name):
    settings = {"num_envs": 4, "env_kwargs": probe_kwargs(name), "actors": 2}
    run = train(small(name), "ProbeMatch-v0", steps=4096 * LONGER.get(name, 1), **settings)
    assert run.runner == "ray" and score(name, run.policy, "Match").mean > 0.9


@slow
@pytest.mark.parametrize("name", ["ppo", "impala", "a3c", "apex", "es"])
def test_each_layout_carries_memory_on_simulators_through_a_killed_actor(name):
    settings = {"num_envs": 4, "backend": "gymnasium", "steps": 16384 * LONGER.get(name, 1)}
    agent, kill = small(name, memory="gru"), lambda: titled("actor")[0].kill()
    rows = train_with({0.1: kill}, agent, "ProbeRecall-v0", actors=2, **settings)
    assert rows[-1]["restarts"] == 1 and score(name, canter.load("run"), "Recall").mean > 0.9


@slow
@pytest.mark.parametrize("name", ["ppo", "impala", "apex"])
def test_a_run_learns_through_the_loss_of_a_whole_node(name, tmp_path, caplog):
    """The other node has no room for what was there. Messages are too large to be inline."""
    from ray.cluster_utils import Cluster

    def task():
        padding = gymnasium.spaces.Box(-np.inf, np.inf, (4 + 128,))
        env = gymnasium.make("CartPole-v1")
        return gymnasium.wrappers.TransformObservation(env, lambda x: np.pad(x, (0, 128)), padding)

    settings = preset_for(name, "CartPole-v1", None, {}) | {"addons": []}
    settings |= {"actors": 2, "num_envs": 16, "shards": 2 if name == "apex" else None}
    settings |= {"buffer_size": 50_000, "steps": 150_000} if name == "apex" else {}
    (home := tmp_path / "home").mkdir()
    with privately(home):
        cluster = Cluster(shutdown_at_exit=False)
        try:
            on_loopback = {"include_dashboard": False, "node_ip_address": "127.0.0.1"}
            cluster.add_node(num_cpus=2 + (name == "apex"), **on_loopback)
            second = cluster.add_node(num_cpus=1 + (name == "apex"), **on_loopback)
            kill = {0.2: lambda: cluster.remove_node(second, allow_graceful=False)}
            rows = train_with(kill, name, task, address=cluster.address, **settings)
        finally:
            cluster.shutdown()
    assert rows[-1]["restarts"] == 1 + (name == "apex") and rows[-1]["lost_steps"]
    assert "died, with its" in caplog.text
    assert canter.evaluate(canter.load("run"), task, episodes=20).mean > 200


@slow
def test_a_killed_driver_takes_its_processes_along_and_resumes_with_its_replay(run):
    line = "train dqn CartPole-v1 --actors 2 --steps 60000 --checkpoint-every 2000 --log-every 2000"
    driver = start(line)
    while len(list(Path("run/checkpoints").glob("*.safetensors"))) < 3:
        time.sleep(0.05)
    roles, family = titled("", driver), driver.children(recursive=True)
    driver.kill()
    assert len(roles) == 4 and not survivors(roles)
    assert not survivors(family, 120)  # Ray's own agents take a minute
    driver.communicate()
    before = last_checkpoint()["shards.1.state.replay.frames.obs"]
    assert run("resume run --shards 2")["steps"] >= 60_000
    after = last_checkpoint()["shards.1.state.replay.frames.obs"]
    assert len(after) > len(before) > 100
    np.testing.assert_array_equal(after[:100], before[:100])


@slow
def test_a_hung_actor_is_replaced_and_one_that_keeps_dying_stops_the_run(caplog, tmp_path):
    hanging = {"how": "hang", "once": str(tmp_path / "once"), "pause": 0.2}
    run = train(TINY, Faulty, env_kwargs=hanging, actors=1, steps=48, step_timeout=1)
    assert run.metrics[-1]["restarts"] == 1 and "silent for 7 s (step_timeout)" in caplog.text
    with pytest.raises(canter.ProcessError, match=r"Actor 0 died\. It failed 3 times in a row"):
        train(TINY, Faulty, env_kwargs={"how": "exit"}, actors=1)


@slow
def test_evaluation_workers_play_unseen_levels_and_change_nothing():
    settings = {"actors": 2, "num_envs": 4, "steps": 256, "eval_episodes": 4, "eval_every": 64}
    settings |= {"env_kwargs": {"num_levels": 3, "view": "symbolic"}, "time_limit": 50}
    apart, within = (train(TINY, "CoinRun-v0", eval_workers=n, **settings) for n in (2, 0))
    np.testing.assert_array_equal(weights(apart.policy), weights(within.policy))
    found = [
        [{n: x for n, x in r.items() if "eval_" in n} for r in run.metrics]
        for run in (apart, within)
    ]
    assert found[0] == found[1] and sum("eval_train_success" in row for row in found[0]) == 4
    np.testing.assert_array_equal(
        *(weights(canter.load(r.path, best=True)) for r in (apart, within))
    )


@slow
@pytest.mark.parametrize("kind", [canter.SAC, canter.TD3])
def test_hindsight_works_in_shards_for_several_learners(kind):
    agent = kind(hidden=(64, 64), batch_size=128, gamma=0.9, prioritized=True, learning_rate=3e-3)
    how = {"actors": 2, "shards": 2, "learners": 2, "steps": 8000, "updates_per_step": 0.25}
    run = train(agent, Reach, addons=["her"], **how)
    assert canter.evaluate(run.policy, Reach).success_rate > 0.8


@slow
def test_a_log_fills_the_shards_and_an_offline_run_goes_on_with_actors():
    canter.record("CartPole-v1", "log.npz", steps=2000)
    how = {"data": "log.npz", "steps": 256, "addons": ["normalize_obs"]}
    primed = train(canter.DQN(hidden=(8,)), "CartPole-v1", actors=2, **how)
    held = last_checkpoint(primed.path)
    assert sum(held[f"shards.{actor}.state.replay.steps_written"] for actor in (0, 1)) == 2256
    assert primed.policy.pure.stats["NormalizeObs"]["obs"].count == 2256
    offline = train(canter.CQL(hidden=(8,)), **how)
    online = canter.resume(offline.path, env="CartPole-v1", actors=2, steps=2000, progress=False)
    assert online.runner == "ray" and online.metrics[-1]["replay_steps"] > 3500


@slow
def test_cores_are_pinned_and_gpus_must_exist():
    def look():
        actors = titled("actor")
        assert sorted(len(actor.cpu_affinity()) for actor in actors) == [1, 1]
        cores = {tuple(one.cpu_affinity()) for one in [*actors, *titled("learner")]}
        assert len(cores) == min(3, len(psutil.Process().cpu_affinity()))

    train_with({0.1: look}, TINY, Counter, actors=2, steps=64, pin_cores=True)
    with pytest.raises(canter.SettingError, match="asks for 2000 GPUs"):
        train(TINY, Counter, actors=2, actor_gpus=1000)


@slow
def test_a_script_brings_its_own_method_and_id_and_ready_made_batches():
    Path("script.py").write_text(
        """
import gymnasium, canter, os
from tests.tasks import Counter

class Mine(Counter):
    def step(self, action):
        assert os.environ["HOME"] == HOME
        print("noise")
        return super().step(action)

class Method(canter.A2C):
    hidden: tuple[int, ...] = ()

HOME = os.environ["HOME"]
gymnasium.register("Mine-v0", Mine)
print(canter.train(Method(), "Mine-v0", actors=2, steps=64, seeds=2)[1].metrics[-1]["return_mean"])
batch = lambda: gymnasium.make_vec("CartPole-v1", 3, "sync")
print(canter.train(Method(), batch, actors=2, steps=1).steps)
assert os.environ["HOME"] == HOME
"""
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.stdout.split() == ["6.0", "96"], done.stderr


def test_a_stored_address_is_joined_only_if_the_user_has_given_it(run):
    path = train(TINY, Licensed, env_kwargs={"ledger": "ledger"}, steps=8).path / "run.json"
    stored = json.loads(path.read_text())
    stored["options"] |= {"actors": 1, "address": "127.0.0.1:1"}
    path.write_text(json.dumps(stored))
    assert "is the cluster '127.0.0.1:1'" in run(f"resume {path.parent}", 2)["error"]


@slow
@pytest.mark.parametrize(
    ("method", "settings"),
    [("ppo", {}), ("ppo", {"learners": 2}), ("dqn", {"steps": 60_000, "shards": 2})],
)
def test_a_bonus_crosses_a_chain(method, settings):
    task = {"env_kwargs": {"length": 24}}
    how = {"steps": 80_000, "actors": 2, "num_envs": 8, "addons": ["rnd"]} | settings
    last = train(method, "Chain-v0", **task, **how).metrics[-1]
    assert last["visited"] == 25
    assert last["return_mean"] > 0.9


@slow
def test_actors_pass_on_what_a_head_predicts():
    how = {"steps": 8192, "actors": 2, "num_envs": 4, "time_limit": 50, "addons": [FACTS]}
    assert train(small("ppo"), Clockwork(), **how).metrics[-1]["predict_error"] < 0.2
