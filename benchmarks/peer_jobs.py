"""The peers' side of each pair in the other benchmarks. Runs in the peers' own environment.

Usage: python peer_jobs.py JOB. Prints one JSON object.
"""

import json
import sys
import time
import timeit
from functools import partial


def rejax_ppo() -> dict[str, float]:
    import jax
    from rejax import PPO

    steps = 4 * 1024 * 1024
    agent = PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        num_envs=4,
        num_steps=128,
        num_epochs=4,
        num_minibatches=4,
        learning_rate=2.5e-4,
        max_grad_norm=0.5,
        total_timesteps=steps,
        eval_freq=steps,
        skip_initial_evaluation=True,
    ).replace(eval_callback=lambda *_: 0.0)
    key = jax.random.PRNGKey(0)
    train = jax.jit(agent.train).lower(key).compile()
    start = time.perf_counter()
    jax.block_until_ready(train(key))
    return {"steps_per_second": steps / (time.perf_counter() - start)}


def steady_rate(model, warm: int, steps: int) -> dict[str, float]:
    model.learn(warm)  # start-up and compilation are left out, as on canter's side
    start = time.perf_counter()
    model.learn(steps, reset_num_timesteps=False)
    return {"steps_per_second": steps / (time.perf_counter() - start)}


def sb3_ppo() -> dict[str, float]:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)  # faster than two for networks this small
    env = make_vec_env("CartPole-v1", 4)
    model = PPO("MlpPolicy", env, 2.5e-4, n_steps=128, batch_size=128, n_epochs=4, ent_coef=0.01)
    return steady_rate(model, 1024, 40 * 1024)


def rlexplore(bonus: str) -> dict[str, float]:
    import gymnasium
    import torch
    from rllte.agent import PPO
    from rllte.env.utils import Gymnasium2Torch
    from rllte.xplore import reward

    torch.set_num_threads(1)
    envs = gymnasium.vector.SyncVectorEnv([partial(gymnasium.make, "CartPole-v1")] * 4)
    envs = Gymnasium2Torch(gymnasium.wrappers.RecordEpisodeStatistics(envs), "cpu")
    agent = PPO(envs, hidden_dim=64, batch_size=128)
    agent.set(reward=getattr(reward, bonus)(envs))
    agent.train(2048)
    start, steps = time.perf_counter(), 40 * 1024
    agent.train(steps, log_interval=100)
    return {"steps_per_second": steps / (time.perf_counter() - start)}


def twin(name: str) -> dict[str, float]:
    """Stable-Baselines3's or sb3-contrib's defaults, which twins.py repeats on canter's side."""
    import stable_baselines3 as sb3
    import torch
    from sb3_contrib import TRPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.noise import NormalActionNoise
    from tasks import BitFlip

    torch.set_num_threads(2 if name in ("td3", "ddpg", "sac") else 1)  # as their products need
    if name == "a2c":
        return steady_rate(sb3.A2C("MlpPolicy", make_vec_env("CartPole-v1", 8)), 1000, 40_000)
    if name == "trpo":
        return steady_rate(
            TRPO("MlpPolicy", make_vec_env("CartPole-v1", 4), n_steps=512), 2048, 20 * 2048
        )
    if name == "dqn":
        return steady_rate(sb3.DQN("MlpPolicy", "CartPole-v1"), 1000, 10_000)
    if name == "her":
        replay = {"replay_buffer_class": sb3.HerReplayBuffer, "buffer_size": 100_000}
        return steady_rate(sb3.DQN("MultiInputPolicy", BitFlip(), **replay), 1000, 8000)
    noise = {} if name == "sac" else {"action_noise": NormalActionNoise([0.0], [0.1])}
    return steady_rate(getattr(sb3, name.upper())("MlpPolicy", "Pendulum-v1", **noise), 150, 600)


def cpprb_priorities() -> dict[str, float]:
    import cpprb
    from tasks import sample_and_update, transitions

    rows = transitions()
    fields = {name: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for name, x in rows.items()}
    replay = cpprb.PrioritizedReplayBuffer(len(rows["obs"]), fields, alpha=0.6)
    replay.add(**rows)
    return sample_and_update(lambda: replay.sample(256, 0.4)["indexes"], replay.update_priorities)


def sbx_sac() -> dict[str, float]:
    from sbx import SAC

    return steady_rate(SAC("MlpPolicy", "Pendulum-v1", learning_starts=100), 200, 2000)


def sbx_cheetah(seed: str) -> dict[str, float]:
    """RL Zoo's settings, which are the defaults but for a longer warm-up."""
    import gymnasium
    from sbx import SAC
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.monitor import Monitor

    model = SAC("MlpPolicy", "HalfCheetah-v5", learning_starts=10_000, seed=int(seed))
    start = time.perf_counter()
    model.learn(100_000)
    seconds, env = time.perf_counter() - start, Monitor(gymnasium.make("HalfCheetah-v5"))
    return {"seconds": seconds, "mean": float(evaluate_policy(model, env, 20)[0])}


def envpool_frames(num_envs: str) -> dict[str, float]:
    import envpool
    import numpy as np

    envs = envpool.make_gymnasium("CoinrunHard-v0", num_envs=int(num_envs), channel_first=False)
    actions = np.random.default_rng(0).integers(15, size=(200_000 // int(num_envs), int(num_envs)))
    envs.reset()
    start = time.perf_counter()
    for action in actions:
        envs.step(action)
    return {"steps_per_second": actions.size / (time.perf_counter() - start)}


def torch_convolutions(encoder: str, batch: str) -> dict[str, float]:
    import torch
    from torch import nn

    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    def conv(inputs, width):
        return nn.Conv2d(inputs, width, 3, padding=1)

    if encoder == "nature":
        layers = [nn.Conv2d(3, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU()]
        layers += [nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 512), nn.ReLU()]
    else:
        layers = []
        for inputs, n in ((3, 16), (16, 32), (32, 32)):
            layers += [conv(inputs, n), nn.MaxPool2d(3, 2, 1)]
            layers += [Residual(nn.ReLU(), conv(n, n), nn.ReLU(), conv(n, n)) for _ in range(2)]
        layers += [nn.ReLU(), nn.Flatten(), nn.Linear(2048, 256), nn.ReLU()]
    network = nn.Sequential(*layers)
    frames = torch.randint(256, (int(batch), 3, 64, 64), dtype=torch.uint8)
    for _ in range(2):  # the first round warms up
        start = time.perf_counter()
        for _ in range(8):
            network(frames / 255).square().mean().backward()
    return {"steps_per_second": 8 * int(batch) / (time.perf_counter() - start)}


def sb3_on_envpool(game: str, split: str = "train", seed: int = 0):
    """The same simulators as canter's side, as a Stable-Baselines3 batch."""
    import envpool
    import numpy as np
    from stable_baselines3.common.vec_env import VecEnv, VecMonitor

    if game == "pong":
        pool = envpool.make_gymnasium("Pong-v5", num_envs=8, repeat_action_probability=0.25)
    else:
        start, count = (0, 200) if split == "train" else (2**30, 2**30 - 1)
        levels = {"start_level": start, "num_levels": count}
        pool = envpool.make_gymnasium("CoinrunEasy-v0", num_envs=64, seed=1000 * seed, **levels)

    class Batch(VecEnv):
        def reset(self):
            return pool.reset()[0]

        def step_async(self, actions):
            pool.send(actions)

        def step_wait(self):
            obs, rewards, terminated, truncated, _ = pool.recv()
            ended, infos = np.flatnonzero(terminated | truncated), [{} for _ in rewards]
            for lane in ended:
                infos[lane]["terminal_observation"] = obs[lane].copy()
                infos[lane]["TimeLimit.truncated"] = truncated[lane]
            if len(ended):
                obs[ended] = pool.reset(ended.astype(np.int32))[0]
            return obs, rewards, terminated | truncated, infos

        def get_attr(self, *_):
            return [None] * self.num_envs

        def env_is_wrapped(self, *_):
            return [False] * self.num_envs

        close = set_attr = env_method = get_attr

    return VecMonitor(Batch(pool.num_envs, pool.observation_space, pool.action_space))


def sb3_pixels(game: str) -> dict[str, float]:
    from stable_baselines3 import PPO

    if game == "pong":
        settings = {"n_steps": 128, "batch_size": 256, "n_epochs": 4}
    else:
        settings = {"n_steps": 32, "batch_size": 256, "n_epochs": 3}
    model = PPO("CnnPolicy", sb3_on_envpool(game), 2.5e-4, ent_coef=0.01, **settings)
    return steady_rate(model, 1, 6 * 1024 if game == "pong" else 16 * 1024)


def sb3_procgen(seed: str) -> dict[str, float]:
    """500,000 steps with the Procgen paper's settings and the Nature network, then its scores."""
    import numpy as np
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    start = time.perf_counter()
    envs = VecNormalize(sb3_on_envpool("coinrun", seed=int(seed)), norm_obs=False, gamma=0.999)
    settings = {"n_steps": 256, "batch_size": 2048, "n_epochs": 3, "gamma": 0.999, "ent_coef": 0.01}
    model = PPO("CnnPolicy", envs, 5e-4, seed=int(seed), **settings).learn(500_000)
    result = {"seconds": time.perf_counter() - start}
    for split in ("train", "test"):
        fresh = sb3_on_envpool("coinrun", split, 1 + int(seed))
        result[split] = float(np.mean(evaluate_policy(model, fresh, 512, deterministic=False)[0]))
    return result


def sb3_predict(method: str, env: str) -> dict[str, float]:
    import stable_baselines3
    import torch

    torch.set_num_threads(1)
    model = getattr(stable_baselines3, method.upper())("MlpPolicy", env)
    obs = model.env.reset()[0]
    times = timeit.repeat(lambda: model.predict(obs, deterministic=True), number=2000, repeat=5)
    return {"seconds": min(times) / 2000}


def sb3_search(seed: str) -> dict[str, float]:
    """32 trials over canter's default space for PPO, pruned alike, then two fresh seeds."""
    import numpy as np
    import optuna
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    torch.set_num_threads(1)
    first, made = int(seed), []

    def scores(trial, seed, checks):
        model = PPO(
            "MlpPolicy",
            make_vec_env("CartPole-v1", 8, seed),
            trial.suggest_float("learning_rate", 3e-5, 1e-2, log=True),
            gamma=1 - trial.suggest_float("gamma", 0.001, 0.1, log=True),
            gae_lambda=1 - trial.suggest_float("gae_lambda", 0.01, 0.3, log=True),
            clip_range=trial.suggest_float("clip_range", 0.1, 0.4),
            ent_coef=trial.suggest_float("entropy_weight", 1e-5, 0.05, log=True),
            max_grad_norm=trial.suggest_float("max_grad_norm", 0.3, 5, log=True),
            n_steps=32,
            batch_size=256,
            n_epochs=20,
            seed=seed,
        )
        for check in range(1, checks + 1):
            model.learn(25_000 * check // checks - model.num_timesteps, reset_num_timesteps=False)
            yield evaluate_policy(model, make_vec_env("CartPole-v1", 20, 10_000), 20)[0]

    def objective(trial):
        for check, score in enumerate(scores(trial, first, 5)):
            made.append(score)
            trial.report(score, check)
            if check < 4 and trial.should_prune():
                raise optuna.TrialPruned
        return score

    sampler, pruner = optuna.samplers.TPESampler(seed=first), optuna.pruners.MedianPruner(5, 1)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    study.optimize(objective, 32)
    fresh = [next(scores(study.best_trial, first + n, 1)) for n in (1, 2)]
    return {"checks": len(made), "mean": float(np.mean(fresh))}


def zoo(library: str, task: str) -> dict[str, float]:
    """RL Zoo's settings and full step budget. speed.py times the whole process."""
    from stable_baselines3.common.env_util import make_vec_env

    if library == "sb3":
        import torch
        from stable_baselines3 import PPO, SAC

        torch.set_num_threads(1)
    else:
        from sbx import PPO, SAC

    if task == "pendulum":
        SAC("MlpPolicy", "Pendulum-v1", learning_rate=1e-3).learn(20_000)
        return {}
    PPO(
        "MlpPolicy",
        make_vec_env("CartPole-v1", 8),
        learning_rate=lambda left: 1e-3 * left,
        clip_range=lambda left: 0.2 * left,
        n_steps=32,
        batch_size=256,
        n_epochs=20,
        gamma=0.98,
        gae_lambda=0.8,
        ent_coef=0.0,
    ).learn(100_000)
    return {}


def d3rlpy_updates(name: str, steps: str) -> dict[str, float]:
    """Its `fit`, on the better of one thread and two, with no logging or saving."""
    import d3rlpy
    import torch
    from d3rlpy import algos
    from tasks import logged_steps

    config = {
        "bc": algos.BCConfig,
        "discrete-bc": algos.DiscreteBCConfig,
        "bcq": partial(algos.DiscreteBCQConfig, share_encoder=False),
        "discrete-cql": algos.DiscreteCQLConfig,
        "cql": partial(algos.CQLConfig, alpha_learning_rate=0, temp_learning_rate=0),
        "iql": algos.IQLConfig,
        "td3bc": algos.TD3PlusBCConfig,
    }[name]
    data = d3rlpy.dataset.MDPDataset(**logged_steps(name == "bcq" or "discrete" in name))
    method, rates = config(batch_size=256).create(), []
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    for threads, count in ((2, 10), (1, int(steps)), (2, int(steps))):
        torch.set_num_threads(threads)
        start = time.perf_counter()
        method.fit(data, count, count, save_interval=2, **quiet)
        rates.append(count / (time.perf_counter() - start))
    return {"steps_per_second": max(rates[1:])}


def rllib(method: str, learners: str, seconds: str) -> dict[str, float]:
    """As canter's rows in cluster.py. Ray is started as canter starts it, to stay on loopback."""
    import os
    import tempfile
    from pathlib import Path

    off = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER RAY_USAGE_STATS_ENABLED RAY_ENABLE_UV_RUN_RUNTIME_ENV"
    os.environ.update(dict.fromkeys(off.split(), "0"), HOME=tempfile.mkdtemp(dir="."))
    os.environ["HOME"] = str(home := Path.home().absolute())
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    import ray
    import torch
    from ray.rllib.algorithms.impala import IMPALAConfig
    from ray.rllib.algorithms.ppo import PPOConfig

    torch.set_num_threads(1)
    ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1", num_cpus=4)
    if method == "ppo":
        config, lanes, rollout = PPOConfig().training(num_epochs=4, minibatch_size=256), 8, 128
    else:
        config, lanes, rollout = IMPALAConfig().reporting(min_time_s_per_iteration=2), 5, 50
    network = {"fcnet_hiddens": [64, 64], "fcnet_activation": "tanh", "vf_share_layers": False}
    algorithm = (
        config.environment("CartPole-v1")
        .env_runners(
            num_env_runners=2, num_envs_per_env_runner=lanes, rollout_fragment_length=rollout
        )
        .learners(num_learners=int(learners))
        .training(train_batch_size_per_learner=2 * lanes * rollout)
        .rl_module(model_config=network)
        .build_algo()
    )

    def sampled() -> float:
        return algorithm.train().get("env_runners", {}).get("num_env_steps_sampled_lifetime", 0)

    while (first := sampled()) < 10_000:
        pass
    start = time.perf_counter()
    while time.perf_counter() - start < float(seconds):
        last = sampled()
    rate = (last - first) / (time.perf_counter() - start)
    algorithm.stop()
    ray.shutdown()
    return {"steps_per_second": float(rate)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
