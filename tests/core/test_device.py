import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import canter
from canter.core import policy
from canter.core.device import Program, choose_device, gpu_helps
from canter.loop import Loop
from tests.spy import fused_then_host, train


def fresh(code, **env):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | env, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode().strip()


def test_import_loads_no_jax_and_leaves_gpu_memory_alone(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")
    code = "import canter, os, sys\n"
    code += "print('jax' in sys.modules, os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'])"
    assert fresh(code) == "False false"
    assert fresh(code, XLA_PYTHON_CLIENT_PREALLOCATE="true") == "False true"


def test_the_compilation_cache_is_on_unless_the_user_chose_one(tmp_path):
    code = "import canter; canter.train('ppo', 'ProbeMatch-v0', steps=1, progress=False)"
    fresh(code, XDG_CACHE_HOME=str(tmp_path / "ours"))
    assert list((tmp_path / "ours/canter/jax").glob("jit_run*"))
    code = "import jax, canter.core.device as device\n"
    code += "device.configure(); print(jax.config.jax_compilation_cache_dir)"
    assert fresh(code, JAX_COMPILATION_CACHE_DIR="theirs") == "theirs"


def test_a_gpu_is_for_large_networks_or_many_fused_environments():
    assert not gpu_helps(10_000, 8)
    assert gpu_helps(10_000, 4096)
    assert gpu_helps(1_000_000, 0)


def test_a_missing_device_is_named():
    with pytest.raises(canter.SettingError, match=r"no device 'gpu:9'.*cpu:0"):
        choose_device("gpu:9", lambda: True)


@fused_then_host
def test_training_and_resuming_happen_on_the_chosen_device(backend, monkeypatch):
    used, save = set(), Loop._save

    def note(loop):
        used.update(
            *(x.devices() for x in loop._runner.arrays(0).values() if hasattr(x, "devices"))
        )
        save(loop)

    monkeypatch.setattr(Loop, "_save", note)
    run = train(
        "ppo", "ProbeMatch-v0", steps=64, rollout=4, backend=backend, device="cpu:1", eval_every=32
    )
    canter.resume(run, steps=128, progress=False)
    assert used == {jax.devices("cpu")[1]}


def test_images_from_simulators_are_scored_on_the_chosen_device(monkeypatch):
    space, used, act = Box(0, 255, (64, 64, 3), np.uint8), set(), policy._act

    def note(*args):
        used.update((found := act(*args))[0].devices())
        return found

    trainer = canter.Trainer(canter.PPO(rollout=1, minibatches=1), space, Discrete(15))
    monkeypatch.setattr(policy, "_act", note)
    canter.evaluate(trainer.policy, "CoinrunEasy-v0", 1, device="cpu:1", time_limit=2)
    assert used == {jax.devices("cpu")[1]}


@fused_then_host
def test_a_program_that_turned_on_64_bits_can_train(backend):
    code = f"""import canter
run = canter.train("ppo", "Pendulum-v1", steps=1, memory="gru", num_envs=2, backend="{backend}")
print(canter.evaluate(canter.load(run), "Pendulum-v1", 2).episodes)"""
    assert fresh(code, JAX_ENABLE_X64="1") == "2"


def test_a_program_whose_working_memory_cannot_fit_is_refused():
    def sorted_table(x):
        return jax.numpy.sort(jax.numpy.outer(x, x), axis=0)[5]

    program = Program(sorted_table, jax.devices("cpu")[0], jax.ShapeDtypeStruct((10**6,), "f4"))
    with pytest.raises(canter.SettingError, match="GB of working memory"):
        program.compile().result()
