"""Wrappers that a student might write, for the experiments and the tests."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

import animation


def scale_reward(env: gym.Env, factor: float) -> gym.Env:
    """Return env with each reward multiplied by factor."""
    return gym.wrappers.TransformReward(env, lambda reward: factor * float(reward))


class UprightReward(gym.RewardWrapper):
    """A reward of 1 while the pole is within 2 degrees of upright, and otherwise 0."""

    def reward(self, reward: SupportsFloat) -> float:
        return float(abs(animation.get_true_state(self)[2]) < np.radians(2))


class NoisyReward(gym.RewardWrapper):
    """Adds Gaussian noise with a standard deviation of 1 to the reward."""

    def reward(self, reward: SupportsFloat) -> float:
        return float(reward) + self.np_random.normal(0, 1)


class PositionPenalty(gym.RewardWrapper):
    """Subtracts up to 0.5 from the reward, in proportion to the cart's |x|."""

    def reward(self, reward: SupportsFloat) -> float:
        return float(reward) - 0.5 * abs(animation.get_true_state(self)[0]) / 2.4


class ShapedReward(gym.Wrapper):
    """A reward of `step - cost * (state @ state)`, or `terminal` at a termination."""

    def __init__(
        self,
        env: gym.Env,
        step: float = 1,
        cost: float = 0,
        terminal: float | None = None,
    ) -> None:
        super().__init__(env)
        self.step_reward = step
        self.cost = cost
        self.terminal_reward = terminal

    def step(self, action: Any) -> tuple:
        state, _, terminated, truncated, info = self.env.step(action)
        reward = self.step_reward - self.cost * float(state @ state)
        if terminated and self.terminal_reward is not None:
            reward = self.terminal_reward
        return state, reward, terminated, truncated, info
