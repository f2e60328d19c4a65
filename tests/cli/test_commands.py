import json
import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

import canter
from canter.cli.main import main
from tests.spy import train, weights

CANTER = [sys.executable, "-m", "canter"]
SMALL = "--rollout 8 --epochs 1 --minibatches 1 --hidden 8"


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def start():
    started = []

    def start(line, **streams):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
        started.append(
            subprocess.Popen([*CANTER, *line.split()], start_new_session=True, **streams)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_the_first_command_solves_cartpole(run):
    trained = run("train ppo CartPole-v1")
    assert (trained["runner"], Path(trained["out"]).parent.name) == ("fused", "runs")
    assert trained["seconds"] > trained["compile_seconds"] > 0 < trained["steps_per_second"]
    scored = run(f"eval {trained['out']} --backend gymnasium --episodes 20")
    assert scored["mean"] >= 475
    assert (scored["episodes"], scored["actions"], len(scored["interval"])) == (20, "greedy", 2)


def test_a_users_function_trains_resumes_and_is_scored(run):
    Path("my_plant.py").write_text("from tests.tasks import Counter as make, noisy")
    assert (
        run(f"train ppo my_plant:make --steps 32 --out a --set env.length=4 {SMALL}")["steps"] == 32
    )
    assert run("resume a --steps 64 --set gamma=0.5")["runner"] == "host"
    scored = run("eval a --episodes 1 --checkpoints")
    assert (scored["mean"], scored["interval"]) == (10, [None, None])
    assert scored["checkpoints"][-1]["steps"] == 64
    assert run("eval a --best --set env.length=2")["mean"] == 3
    assert run("eval a/policy.safetensors --env my_plant:noisy")["mean"] == 6


def test_seeds_add_ons_and_a_config_file(run):
    Path("c.toml").write_text('method = "ppo"\nenv = "ProbeMatch-v0"\nsteps = 64\nout = "a"')
    trained = run(f"train --config c.toml --seeds 2 --with normalize_obs {SMALL}")
    assert [Path(one["out"]).name for one in trained["runs"]] == ["seed-0", "seed-1"]
    assert canter.load("a/seed-1").pure.addons == (canter.NormalizeObs(),)
    assert run("resume a --steps 128")["steps"] == 128
    assert run("eval a --episodes 10")["episodes"] == 20


def test_list(run, capfd):
    found = run("list")
    assert found["methods"].keys() >= {"ppo", "dqn", "sac"}
    assert "normalize_obs" in found["addons"]
    assert "ppo" in found["envs"]["CartPole-v1"]["presets"]
    assert main(["list", "sac"]) == 0
    assert "target_entropy" in capfd.readouterr().out


def test_check(run):
    fitting = set(run("check Pendulum-v1 --steps 200")["methods"])
    assert fitting >= {"ppo", "sac", "td3", "es"} and not fitting & {"dqn", "acer", "linucb"}
    assert run("check tests.tasks:OneLegal --set env.in_obs=false")["notes"] == []
    assert "step 4: the reward is NaN" in run("check tests.tasks:Faulty --env.how nan", 2)["error"]
    assert (
        "leaves its bounds"
        in run("check tests.tasks:Counter --steps 1100 --env.length 1050", 2)["error"]
    )
    assert "failed" in run("check tests.tasks:Faulty --env.at 15 --steps 20", 2)["error"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train pop CartPole-v1", "Did you mean 'ppo'"),
        ("train ppo CartPole-v9", "Unknown environment"),
        ("train ppo", "No environment"),
        ("train sac CartPole-v1", "Use PPO or DQN"),
        ("train ppo CartPole-v1 --steps -5", "steps must be a whole number"),
        ("train ppo CartPole-v1 --set gamma", "NAME=VALUE"),
        ("train ppo CartPole-v1 --set gama=1", "Did you mean 'gamma'"),
        ("train ppo CartPole-v1 --gama 1", "Did you mean 'gamma'"),
        ("train ppo CartPole-v1 --with rdn", "Unknown add-on"),
        ("train ppo CartPole-v1 --backend jax", "Unknown backend"),
        ("train ppo CartPole-v1 --config none.toml", "No such file"),
        ("train ppo CartPole-v1 --optimizer adan2", "Unknown optimizer"),
        ("train ppo CartPole-v1 --num-envs 1e12", "of memory is free"),
        ("resume nowhere", "holds no run"),
        ("eval nowhere", "holds no run"),
        ("eval", "required: RUN"),
        ("trian", "invalid choice"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(line, message, capfd):
    assert main(line.split()) == 2
    out, err = capfd.readouterr()
    assert out == ""
    assert message in err
    assert err.count("\n") == 1
    assert not list(Path().iterdir())


def test_a_simulators_own_crash_shows_its_traceback(capfd):
    assert main(f"train ppo tests.tasks:Faulty {SMALL}".split()) == 1
    assert 'raise RuntimeError("the boiler burst")' in capfd.readouterr().err


def test_help_does_not_load_jax():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *CANTER[1:], "--help"], capture_output=True
    )
    assert b"resume" in done.stdout
    assert b" jax" not in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_saves_and_exits(start, number):
    process = start(f"train ppo CartPole-v1 --steps 1e9 --log-every 6400 --out a --json {SMALL}")
    wait_until(Path("a/metrics.jsonl").exists)
    os.killpg(process.pid, number)
    out, err = process.communicate()
    result = json.loads(out)
    assert (process.returncode, result["interrupted"]) == (130, True)
    assert b"Traceback" not in err
    assert b"\x1b" not in err
    assert result["steps"] >= 6400
    assert Path(f"a/checkpoints/{result['steps']:012d}.safetensors").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_command_even_if_it_hangs(start, number):
    line = "train ppo tests.tasks:Faulty --num-envs 2 --workers 2 --env.how hang --env.at 20"
    process = start(f"{line} --env.once hung --out a {SMALL}")
    wait_until(Path("hung").exists)
    workers = psutil.Process(process.pid).children()
    os.killpg(process.pid, number)
    process.wait()

    def alive(worker):
        with suppress(psutil.NoSuchProcess):
            return worker.status() != psutil.STATUS_ZOMBIE

    assert len(workers) == 2
    wait_until(lambda: not any(map(alive, workers)))
    assert canter.load("a")


def test_kill_9_at_any_moment_leaves_a_run_that_resumes_exactly(start):
    """It saves after every rollout, so most kills land in the middle of saving."""
    settings = {"steps": 8000, "hidden": (8,), "warmup": 64, "buffer_size": 500, "preset": False}
    flags = "--steps 8000 --hidden 8 --warmup 64 --buffer-size 500 --preset no --checkpoint-every 8"
    command, newest = f"train dqn CartPole-v1 --out a {flags}", ""
    for delay in np.random.default_rng(0).uniform(0, 0.05, 5):
        process = start(command)

        def latest():
            return max(
                (path.name for path in Path("a/checkpoints").glob("*.safetensors")), default=""
            )

        wait_until(lambda seen=newest: latest() > seen)
        time.sleep(delay)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        command, newest = "resume a", latest()
        assert canter.load(f"a/checkpoints/{newest}")
        assert canter.load("a")
    resumed = canter.resume("a", checkpoint_every=4000, progress=False)
    whole = train("dqn", "CartPole-v1", **settings)
    np.testing.assert_array_equal(weights(resumed.policy), weights(whole.policy))


def test_progress_is_live_on_a_terminal_and_plain_elsewhere(start, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    line = f"train ppo CartPole-v1 --steps 6400 {SMALL}"
    plain = start(line).communicate()[1].decode()
    ours, theirs = pty.openpty()
    start(line, stderr=theirs)
    os.close(theirs)
    live = b""
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            live += chunk
    for shown in (plain, live.decode()):
        assert all(part in shown for part in ("6,400/6,400 steps", "/s", "left", "return"))
    assert b"\x1b[" in live
    assert "\x1b" not in plain
