"""The benchmark's baselines: `python figures/peer.py ppo|dqn SEED`.

They run in a process of their own, which never imports TensorFlow.
"""

import sys
from typing import Any

import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env

# The presets are those of rl-baselines3-zoo for CartPole-v1.
TUNED_PPO = {
    "n_steps": 32,
    "batch_size": 256,
    "gae_lambda": 0.8,
    "gamma": 0.98,
    "n_epochs": 20,
    "ent_coef": 0,
    "learning_rate": lambda progress_remaining: 0.001 * progress_remaining,
    "clip_range": lambda progress_remaining: 0.2 * progress_remaining,
}
TUNED_DQN = {
    "learning_rate": 0.0023,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}
PEERS: dict[str, Any] = {  # Algorithm, environment count, step count, hyperparameters
    "ppo": (PPO, 8, 100_000, TUNED_PPO),
    "dqn": (DQN, 1, 50_000, TUNED_DQN),
}


def print_episodes(variables: dict, _: dict) -> bool:
    for info in variables["infos"]:
        if "episode" in info:
            steps = variables["self"].num_timesteps
            print(
                f"Episode - Reward sum: {info['episode']['r']} steps {steps}",
                flush=True,
            )
    return True


if __name__ == "__main__":
    torch.set_num_threads(1)  # The fastest setting for networks this small
    algorithm, n_envs, step_count, hyperparameters = PEERS[sys.argv[1]]
    seed = int(sys.argv[2])
    envs = make_vec_env("CartPole-v1", n_envs, seed=seed)
    model = algorithm("MlpPolicy", envs, seed=seed, device="cpu", **hyperparameters)
    model.learn(step_count, callback=print_episodes)
