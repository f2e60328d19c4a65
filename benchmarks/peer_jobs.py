"""The peers' side of each pair in speed.py. Runs in the peers' own environment.

Usage: python peer_jobs.py JOB. Prints one JSON object.
"""

import json
import sys
import time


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


def sbx_sac() -> dict[str, float]:
    from sbx import SAC

    return steady_rate(SAC("MlpPolicy", "Pendulum-v1", learning_starts=100), 200, 2000)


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


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
