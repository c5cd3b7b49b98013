"""Visualization: the angle sweeps, the plots, the cart, the window and the recording.

Nothing here changes a network or env. The sections are:

- Environment helpers, which copy env, set a copy's state and run rollouts in it.
- The lecture's two animators, which sweep the pole's angle and plot each network.
- The other plots: the episode returns, and all three plots together.
- The cart: one frame of it, its drawing, and the trained policy's demo.
- The window, with its keys and its timing.
- The recorder, which writes the same view as a GIF.
- The dashboard, the training callback that feeds the window and the recorder.

The plots, the window and the recorder share the same panels. Each panel creates its
artists once, and afterwards only changes their data. So a frame takes no longer to
draw late in training than early.
"""

import copy
import io
import random
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any, Self, cast

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.wrappers.utils import RunningMeanStd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import Event, FigureManagerBase, KeyEvent
from matplotlib.backends import BackendFilter, backend_registry
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from numpy.typing import ArrayLike
from PIL import Image  # A dependency of matplotlib

type Network = Callable[[np.ndarray], ArrayLike]  # A batch of states in, a batch out
type Vector = Sequence[float] | np.ndarray

# ---- Environment helpers
#
# The plots take their steps in copies of env, which have copies of all its wrappers.
# `set_state` keeps a copy in one state for ten steps. For a wrapper that you write:
#
# - If it uses the global `env.unwrapped`, its copy refers to the wrong cart. The angle
#   plots, the window and the recording are then skipped, with a message.
# - Each copy changes a global or class-level counter. Keep counters on `self`.
# - It may keep up to 10 steps of history. But if it computes velocities from the
#   differences between steps, it gets 0 after `set_state`, and figures/controller.py
#   then misreads the two velocity gains.

NORMALIZERS = (gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward)
RENDERERS = (
    gym.wrappers.HumanRendering,
    gym.wrappers.RecordVideo,
    gym.wrappers.RenderCollection,
)
PYGAME_ATTRIBUTES = ("screen", "clock", "surf")  # Gymnasium's own window
MAX_ROLLOUT_STEPS = 5000


def get_base_env(env: gym.Env) -> CartPoleEnv:
    """Return the cart-pole inside all of env's wrappers."""
    return cast(CartPoleEnv, env.unwrapped)


def get_true_state(env: gym.Env) -> np.ndarray:
    """Return the physical state, which a wrapper's observation may differ from."""
    return np.array(get_base_env(env).state)


def get_env_stack(env: gym.Env) -> list[gym.Env]:
    """Return the base env, and then each of its wrappers from the innermost out."""
    if isinstance(env, gym.Wrapper):
        return [*get_env_stack(env.env), env]
    return [env]


def get_statistics(env: gym.Env) -> dict[str, tuple[RunningMeanStd, str]]:
    """Map a name for each running statistic in env to its owner and its attribute."""
    statistics = {}
    for index, normalizer in enumerate(get_normalizers(env)):
        name = "obs_rms" if hasattr(normalizer, "obs_rms") else "return_rms"
        for attribute in "mean", "var", "count":
            source = getattr(normalizer, name), attribute
            statistics[f"{index}.{name}.{attribute}"] = source
    return statistics


def get_normalizers(env: gym.Env) -> list:
    """Return env's NormalizeObservation and NormalizeReward wrappers."""
    return [layer for layer in get_env_stack(env) if isinstance(layer, NORMALIZERS)]


def reseed_generators(objects: Iterable, seed: int) -> None:
    """Give each random generator among these objects its own new stream."""
    seeds = random.Random(int(seed))
    for value in objects:
        if isinstance(value, np.random.Generator):
            bit_generator: Any = type(value.bit_generator)
            value.bit_generator.state = bit_generator(seeds.getrandbits(32)).state
        elif isinstance(value, (np.random.RandomState, random.Random)):
            value.seed(seeds.getrandbits(32))


@contextmanager
def isolate_global_rng(seed: int = 0) -> Iterator[None]:
    """Seed `np.random` and `random` inside the block, and restore them after it."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


@contextmanager
def preserve_attributes(layers: Sequence[gym.Env]) -> Iterator[None]:
    """Undo every assignment that the block makes to an attribute of these layers."""
    originals = [dict(vars(layer)) for layer in layers]
    try:
        yield
    finally:
        for layer, attributes in zip(layers, originals, strict=True):
            layer.__dict__ = attributes


@contextmanager
def preserve_env_state(env: gym.Env, seed: int = 0) -> Iterator[None]:
    """Let the block use env, with its normalizers frozen, and then restore it.

    Inside the block, the attributes of env and its wrappers are deep copies, and every
    random generator follows `seed`. So the block cannot affect training.
    """
    stack = get_env_stack(env)
    layers = [layer for layer in stack if not isinstance(layer, RENDERERS)]
    with preserve_attributes(layers), isolate_global_rng(seed):
        copies: list = []
        for layer in layers:
            for name in sorted(vars(layer).keys() - PYGAME_ATTRIBUTES):
                memo: dict[int, object] = {id(each): each for each in stack}
                with suppress(Exception):  # An open file, for one, has to be shared.
                    vars(layer)[name] = copy.deepcopy(vars(layer)[name], memo)
                    copies += memo.values()
        reseed_generators(copies, seed)
        for normalizer in get_normalizers(env):
            normalizer.update_running_mean = False
        yield


def step_without_truncation(wrapper: gym.Env, action: int) -> tuple:
    """Step a TimeLimit wrapper, but never report its truncation."""
    observation, reward, terminated, _, info = type(wrapper).step(wrapper, action)
    return observation, reward, terminated, False, info


def copy_env(env: gym.Env, seed: int = 0) -> gym.Env:
    """Return a copy of env with its own random streams, no time limit and no rendering.

    A wrapper's code may refer to the original, so use it in `preserve_env_state(env)`.
    """
    base_env, *wrappers = get_env_stack(env)
    env_copy = copy.copy(base_env)
    memo: dict[int, object] = {id(base_env): env_copy}  # Replacements for deepcopy
    for name in PYGAME_ATTRIBUTES:
        memo[id(getattr(base_env, name, None))] = None
    # Copy the attributes, since deepcopy rebuilds some envs, and loses their edits.
    vars(env_copy).update(copy.deepcopy(vars(base_env), memo))
    env_copy.render_mode = None
    for wrapper in wrappers:
        if isinstance(wrapper, RENDERERS):
            memo[id(wrapper)] = env_copy
            continue
        env_copy = copy.deepcopy(wrapper, memo)
        if isinstance(env_copy, NORMALIZERS):
            env_copy.update_running_mean = False
        if isinstance(env_copy, gym.wrappers.TimeLimit):
            vars(env_copy)["step"] = partial(step_without_truncation, env_copy)
    reseed_generators(memo.values(), seed)
    env_copy.np_random = np.random.default_rng(seed)
    return env_copy


def step_at_state(env_copy: gym.Env, state: Vector, step_count: int) -> list[tuple]:
    """Keep a copy in one state. Return (observation, terminated) for step_count steps.

    No wrapper is told of a termination, since some would then reset or skip frames.
    """
    env_copy.reset()
    base_env = get_base_env(env_copy)
    terminations = []

    def step_without_termination(step: Callable, action: int) -> tuple:
        observation, reward, terminated, _, info = step(action)
        terminations.append(terminated)
        base_env.steps_beyond_terminated = None  # Or Gymnasium warns.
        return observation, reward, False, False, info

    def refuse_reset(**_: object) -> None:
        raise RuntimeError("a wrapper resets the cart inside step")

    stack = get_env_stack(env_copy)
    replaced: list = [(layer, "step", layer.step) for layer in stack]
    replaced += [(base_env, "reset", base_env.reset), (base_env, "tau", base_env.tau)]
    for layer in stack:
        vars(layer)["step"] = partial(step_without_termination, layer.step)
    vars(base_env).update(reset=refuse_reset, tau=0)  # With tau = 0, no time passes.
    results = []
    for index in range(9 + step_count):  # The first 9 fill a wrapper's history.
        base_env.state = np.array(state, dtype=float)
        terminations.clear()
        observation, *_ = env_copy.step(index % 2)
        results.append((observation, any(terminations)))
    for layer, name, original in replaced:
        setattr(layer, name, original)
    return results[-step_count:]


def set_state(env_copy: gym.Env, state: Vector, sample_count: int = 1) -> np.ndarray:
    """Put a copy in a state, and return the mean of sample_count observations of it."""
    steps = step_at_state(env_copy, state, sample_count)
    return np.mean([observation for observation, _ in steps], axis=0)


def make_angle_states(angles: np.ndarray) -> np.ndarray:
    """Return a state for each angle, with the other three components at 0."""
    return np.outer(angles, [0, 0, 1, 0])


def get_observations(env: gym.Env, states: np.ndarray) -> np.ndarray:
    """Return env's observation of each true state, or the mean of 50 if it is noisy."""
    with preserve_env_state(env):
        env_copy = copy_env(env)
        first = set_state(env_copy, states[0])
        second = set_state(env_copy, states[0])
        sample_count = 1 if np.array_equal(first, second) else 50
        return np.array([set_state(env_copy, state, sample_count) for state in states])


def find_terminal_angle(env: gym.Env) -> float:
    """Return the angle that terminates an episode: Gymnasium's, or a wrapper's."""

    def is_terminal(angle: float) -> bool:
        steps = step_at_state(copy_env(env), [0, 0, angle, 0], 4)
        return all(terminated for _, terminated in steps)

    threshold = get_base_env(env).theta_threshold_radians
    low = 0.0
    high = 0.999 * min(threshold, np.pi)
    with preserve_env_state(env):
        if not is_terminal(high):
            return threshold
        for _ in range(15):  # Bisection
            middle = (low + high) / 2
            if is_terminal(middle):
                high = middle
            else:
                low = middle
    return high


def run_rollouts(
    policy: Callable, envs: Sequence[gym.Env], observations: np.ndarray, max_steps: int
) -> list[list[float]]:
    """Step each env until it terminates, or for max_steps. Return each one's rewards.

    policy maps a batch of observations to actions, so each step calls it only once.
    """
    rewards: list[list[float]] = [[] for _ in envs]
    running = set(range(len(envs)))
    for _ in range(max_steps):
        actions = np.asarray(policy(observations)).tolist()
        for i in sorted(running):
            observations[i], reward, terminated, _, _ = envs[i].step(actions[i])
            rewards[i].append(float(reward))
            if terminated:
                running.remove(i)
        if not running:
            break
    return rewards


def run_rollouts_from(
    states: np.ndarray, env: gym.Env, policy: Callable, max_steps: int
) -> list[list[float]]:
    """Return the rewards of one rollout from each true state, in copies of env."""
    with preserve_env_state(env):
        env_copies = [copy_env(env, seed) for seed in range(len(states))]
        observations = np.array(list(map(set_state, env_copies, states, strict=True)))
        return run_rollouts(policy, env_copies, observations, max_steps)


def make_sampling_policy(policy_network: Network) -> Callable:
    """Return the batched policy that samples its actions, as training does."""
    rng = np.random.default_rng(0)

    def sample_actions(observations: np.ndarray) -> np.ndarray:
        left_probabilities = np.asarray(policy_network(observations))[:, 0]
        return np.where(rng.random(len(observations)) < left_probabilities, 0, 1)

    return sample_actions


def get_horizon(gamma: float) -> float:
    """Return 1 + γ + γ² + ..., or MAX_ROLLOUT_STEPS if there is no discount."""
    return 1 / (1 - gamma) if gamma < 1 else MAX_ROLLOUT_STEPS


def get_rollout_length(gamma: float) -> int:
    """Return how many rewards a return needs. Later ones have negligible weight."""
    return min(round(6 * get_horizon(gamma)), MAX_ROLLOUT_STEPS)


def get_rollout_angles(env: gym.Env) -> np.ndarray:
    """Return the angles of the Monte Carlo returns, which span the nonterminal ones."""
    return np.linspace(-0.95, 0.95, 21) * min(find_terminal_angle(env), np.pi)


def estimate_returns(env: gym.Env, policy_network: Network, gamma: float) -> np.ndarray:
    """Return the Monte Carlo return at each rollout angle: the mean of 6 rollouts."""
    states = make_angle_states(get_rollout_angles(env).repeat(6))
    policy = make_sampling_policy(policy_network)
    rollouts = run_rollouts_from(states, env, policy, get_rollout_length(gamma))
    returns = [rewards @ gamma ** np.arange(len(rewards)) for rewards in rollouts]
    return np.reshape(returns, (-1, 6)).mean(axis=1)


def push_right(env_copy: gym.Env) -> list[float]:
    """Return the rewards of taking action 1 until termination, or for 100 steps."""
    observation, _ = env_copy.reset(seed=0)
    (rewards,) = run_rollouts(lambda _: [1], [env_copy], np.array([observation]), 100)
    return rewards


def sample_rewards(env: gym.Env) -> list[float]:
    """Return the rewards of one short episode, in a copy of env."""
    with preserve_env_state(env):
        return push_right(copy_env(env))


def check_independence(env_copy: gym.Env, env: gym.Env) -> None:
    """Raise if using env_copy reads env's state or assigns to any attribute of env."""
    with preserve_env_state(env):
        get_base_env(env).state = None  # Reading it now raises, or gives NaN.
        stack = get_env_stack(env)
        originals = [dict(vars(layer)) for layer in stack]
        for angle in 0, min(2 * get_base_env(env).theta_threshold_radians, np.pi):
            np.asarray_chkfinite(set_state(env_copy, [0, 0, angle, 0]))
        np.asarray_chkfinite(push_right(env_copy))
        for layer, attributes in zip(stack, originals, strict=True):
            for name, value in vars(layer).items():
                if value is not attributes.get(name):
                    raise RuntimeError(f"it assigns to the original's {name}")


def get_render_error(env: gym.Env) -> str:
    """Return why plots made from copies of env would be wrong, or "" if nothing is."""
    has_two_actions = env.action_space == gym.spaces.Discrete(2)
    if not isinstance(env.unwrapped, CartPoleEnv) or not has_two_actions:
        return "env is not a cart-pole with two actions"
    try:
        env_copy = copy_env(env)
    except Exception as error:  # A wrapper's attributes can raise any type.
        return f"env cannot be copied ({error})"
    try:
        check_independence(env_copy, env)
    except Exception as error:
        advice = "in a wrapper, use self.unwrapped in place of env.unwrapped"
        return f"a copy of env does not work by itself ({error}); {advice}"
    if get_true_state(env_copy)[1] < 0:  # The cart's velocity after push_right
        return "action 1 does not push to the right"
    return ""


def can_render(env: gym.Env, description: str) -> bool:
    """Return whether plots of env would be correct. If not, print why."""
    error = get_render_error(env)
    if error:
        print(f"Skipping {description}, since {error}.")
    return not error


# ---- The lecture's two animators

# Okabe and Ito's palette, which colour-blind readers can tell apart
BLUE = "#0072B2"
SKY = "#56B4E9"
ORANGE = "#E69F00"
RED = "#D55E00"
GREEN = "#009E73"
GREY = "#555555"
STYLE: dict = {
    "font.size": 15,
    "axes.titlesize": 17,
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.fontsize": 14,
    "legend.frameon": False,
    "legend.handlelength": 1.4,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.2,
}
MARGINS = {"left": 0.13, "right": 0.97, "bottom": 0.13, "top": 0.85}
POLICY_TITLE = "Actor: action probabilities"
VALUE_TITLE = "Critic: expected return"


@contextmanager
def apply_style() -> Iterator[None]:
    """Use STYLE inside one function, and leave the user's own plots unchanged."""
    # plt.rc_context would also undo what a notebook configures at its first plot.
    originals = {name: plt.rcParams[name] for name in STYLE}
    plt.rcParams.update(STYLE)
    try:
        yield
    finally:
        plt.rcParams.update(originals)


class Angle_policy_animation:
    """Each action's probability against the pole's angle, as stacked bars."""

    @apply_style()
    def __init__(
        self,
        policy_network: Network,
        env: gym.Env | None = None,
        ax: Axes | None = None,
    ) -> None:
        env = env or gym.make("CartPole-v1")
        self.angles = get_sweep_angles(env)
        self.observations = get_observations(env, make_angle_states(self.angles))
        self.ax = ax or create_axes()
        self.figure = get_figure(self.ax)
        self._fig = self.figure  # The lecture's name for it
        self.left = PolyCollection([], facecolor=BLUE, label="Push left")
        self.right = PolyCollection([], facecolor=ORANGE, label="Push right")
        self.ax.add_collection(self.left)
        self.ax.add_collection(self.right)
        self.ax.set(ylim=(0, 1), ylabel="Probability")
        terminal_spans = shade_terminal_angles(self.ax, env, self.angles)
        add_title_and_legend(self.ax, POLICY_TITLE)
        self.artists = [self.left, self.right, *terminal_spans]
        self.policy_network = policy_network

    @property
    def policy_network(self) -> Network:
        """The plotted network. Assign to it, and the next `plt.pause` redraws it."""
        return self.network

    @policy_network.setter
    def policy_network(self, network: Network) -> None:
        self.network = network
        self.update()

    def update(self) -> None:
        """Evaluate the network again."""
        left, right = np.asarray(self.network(self.observations)).T
        self.left.set_verts(make_bars(self.angles, np.zeros_like(left), left))
        self.right.set_verts(make_bars(self.angles, left, left + right))

    def animate(self) -> Self:
        """Redraw from the network's current weights."""
        self.update()
        redraw_window(self.figure)
        return self


class Angle_value_animation:
    """The value against the pole's angle, beside any Monte Carlo returns."""

    @apply_style()
    def __init__(
        self,
        value_network: Network,
        env: gym.Env | None = None,
        gamma: float = 0,
        returns: Vector | None = None,
        ax: Axes | None = None,
        title: str = VALUE_TITLE,
    ) -> None:
        env = env or gym.make("CartPole-v1")
        self.env = env
        self.title = title
        self.angles = get_sweep_angles(env)
        self.observations = get_observations(env, make_angle_states(self.angles))
        self.rollout_angles = get_rollout_angles(env)
        self.ax = ax or create_axes()
        self.figure = get_figure(self.ax)
        self._fig = self.figure  # The lecture's name for it
        (self.line,) = self.ax.plot([], [], color="black", lw=3, label="Estimate")
        (self.points,) = self.ax.plot([], [], "o", color=GREEN, ms=7, clip_on=False)
        self.has_returns = returns is not None
        if returns is not None:
            self.set_returns(returns)
        self.ax.set_ylabel("Value")
        terminal_spans = shade_terminal_angles(self.ax, env, self.angles)
        self.set_gamma(gamma)
        self.artists = [self.line, self.points, *terminal_spans]
        self.value_network = value_network

    @property
    def value_network(self) -> Network:
        """The plotted network. Assign to it, and the next `plt.pause` redraws it."""
        return self.network

    @value_network.setter
    def value_network(self, network: Network) -> None:
        self.network = network
        self.update()

    @apply_style()
    def set_gamma(self, gamma: float) -> None:
        """Fit the title, the legend and the y limits to this discount factor."""
        title = self.title
        if self.has_returns:
            title += f", γ = {gamma}"
            label = "Monte Carlo return"
            step_count = get_rollout_length(gamma)
            if gamma**step_count > 0.01:  # The rollouts omit over 1% of a return.
                label += f", {step_count} steps"
            self.points.set_label(label)
        add_title_and_legend(self.ax, title)
        # Scale by the reward. Limits fitted to the curve would magnify small errors.
        self.ax.set_ylim(get_value_limits(self.env, gamma))

    def set_returns(self, returns: Vector) -> None:
        """Plot the result of `estimate_returns`, or nothing if `returns` is empty."""
        self.points.set_data(self.rollout_angles[: len(returns)], returns)

    def update(self) -> None:
        """Evaluate the network again."""
        values = np.asarray(self.network(self.observations))[:, 0]
        self.line.set_data(self.angles, values)
        expand_y_limits(self.ax, np.append(values, self.points.get_ydata()))

    def animate(self) -> Self:
        """Redraw from the network's current weights."""
        self.update()
        redraw_window(self.figure)
        return self


def get_sweep_angles(env: gym.Env) -> np.ndarray:
    """Return angles out to twice the terminal one, as in the lecture, but at most π."""
    max_angle = min(2 * find_terminal_angle(env), np.pi)
    return np.linspace(-max_angle, max_angle, 101)


def make_bars(angles: np.ndarray, bottoms: np.ndarray, tops: np.ndarray) -> list:
    """Return the four vertices of a bar at each angle."""
    half_width = 0.4 * (angles[1] - angles[0])
    x = angles[:, None] + half_width * np.array([-1, 1, 1, -1])
    y = np.column_stack([bottoms, bottoms, tops, tops])
    return list(np.dstack([x, y]))


def shade_terminal_angles(ax: Axes, env: gym.Env, angles: np.ndarray) -> list[Artist]:
    """Label an angle axis, shade its terminal angles, and return the shaded spans."""
    terminal_angle = find_terminal_angle(env)
    x_limit = 1.012 * angles[-1]  # With a margin for the outermost bars
    ax.set_xlim(-x_limit, x_limit)
    if terminal_angle > np.pi:
        ax.set_xlabel("Pole angle (rad); none is terminal")
        return []
    ax.set_xlabel(f"Pole angle (rad); terminal beyond ±{terminal_angle:.3g}")
    left = ax.axvspan(-2 * x_limit, -terminal_angle, label="Terminal")
    right = ax.axvspan(terminal_angle, 2 * x_limit)
    for span in left, right:
        span.set(facecolor="#DDDDDDAA", edgecolor="none", zorder=1.5)
    return [left, right]


def get_value_limits(env: gym.Env, gamma: float) -> tuple[float, float]:
    """Return y limits that span 0, the value of never terminating, and of the end."""
    rewards = sample_rewards(env)
    unending_value = rewards[0] * get_horizon(gamma)
    low = min(0, unending_value, rewards[-1])
    high = max(0, unending_value, rewards[-1])
    margin = 0.1 * ((high - low) or 1)
    return (low - margin if low < 0 else 0), high + margin


# ---- The other plots


class LearningCurve:
    """Each episode's undiscounted return, with the moving average of the last 20."""

    @apply_style()
    def __init__(self, ax: Axes, env: gym.Env, n_episodes: int) -> None:
        self.ax = ax
        self.n_episodes = n_episodes
        # Use markers, since a line through thousands of noisy points is slow to draw.
        (self.points,) = ax.plot([], [], ".", color=SKY, ms=11, mew=0, label="Episode")
        (self.mean,) = ax.plot([], [], color=BLUE, lw=3, label="Mean of 20")
        ax.set(xlabel="Episode", ylabel="Episode return", ylim=(0, 0.05))
        ax.locator_params("x", integer=True)
        threshold = get_reward_threshold(env)
        if threshold:
            ax.axhline(
                threshold, color=GREY, ls="--", label=f"Threshold: {threshold:g}"
            )
            ax.set_ylim(0, 1.1 * threshold)
        add_title_and_legend(ax, "Learning curve")
        self.artists = [self.points, self.mean]

    def update(self, rewards: Sequence[float]) -> None:
        """Plot these reward sums."""
        episodes = np.arange(1, len(rewards) + 1)
        self.points.set_data(episodes, rewards)
        self.mean.set_data(episodes, compute_moving_average(rewards))
        expand_y_limits(self.ax, rewards)
        x_limit = self.n_episodes
        for stage in 100, 25:  # Start narrow, since most of the learning is early.
            if len(rewards) <= stage:
                x_limit = min(x_limit, stage)
        self.ax.set_xlim(0, max(len(rewards), x_limit) + 1)


def get_reward_threshold(env: gym.Env) -> float | None:
    """Return Gymnasium's reward threshold, unless an edit has made it meaningless."""
    spec = env.spec
    if not spec or not spec.reward_threshold or get_render_error(env):
        return None
    has_default_reward = 0.95 < sample_rewards(env)[0] < 1.05
    is_reachable = (spec.max_episode_steps or np.inf) >= spec.reward_threshold
    return spec.reward_threshold if has_default_reward and is_reachable else None


def compute_moving_average(values: Vector, window: int = 20) -> np.ndarray:
    """Return the mean of the last `window` values, or of as many as there are."""
    sums = np.concatenate([[0], np.cumsum(values)])
    ends = np.arange(1, len(sums))
    counts = np.minimum(ends, window)
    return (sums[ends] - sums[ends - counts]) / counts


@apply_style()
def plot_rewards(
    env: gym.Env, rewards: Sequence[float], ax: Axes | None = None
) -> Figure:
    """Draw the lecture's plot of each episode's reward sum."""
    curve = LearningCurve(ax or create_axes(), env, len(rewards))
    curve.update(rewards)
    return get_figure(curve.ax)


@apply_style()
def plot_results(
    env: gym.Env,
    policy: Network,
    value: Network,
    rewards: Sequence[float],
    gamma: float,
) -> Figure:
    """Draw the lecture's three plots, side by side in one figure."""
    if not can_render(env, "the policy and value plots"):
        return plot_rewards(env, rewards)
    margins = MARGINS | {"left": 0.045, "right": 0.99}
    _, axes = plt.subplots(1, 3, figsize=(21, 5), gridspec_kw=margins)
    Angle_policy_animation(policy, env, axes[1])
    returns = estimate_returns(env, policy, gamma)
    Angle_value_animation(value, env, gamma, returns, axes[2])
    return plot_rewards(env, rewards, axes[0])


def create_axes() -> Axes:
    """Return axes in a new figure."""
    _, ax = plt.subplots(figsize=(8, 5), gridspec_kw=MARGINS)
    return ax


def get_figure(ax: Axes) -> Figure:
    """Return the root figure that contains ax."""
    return cast(Figure, ax.get_figure(root=True))


def add_title_and_legend(ax: Axes, title: str) -> None:
    """Put a title and a legend above the axes."""
    ax.set_title(title, pad=32)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 0.97), ncols=3)


def expand_y_limits(ax: Axes, values: Vector) -> None:
    """Include the values, with a margin so that a live axis seldom changes."""
    bottom, top = ax.get_ylim()
    low = np.nanmin([bottom, *values])
    high = np.nanmax([top, *values])
    margin = 0.1 * (high - low)
    if low < bottom:
        bottom = low - margin
    if high > top:
        top = high + margin
    ax.set_ylim(bottom, top)


# ---- The cart


@dataclass
class Frame:
    """One step to draw: the true state, the action, and the networks' outputs."""

    state: np.ndarray
    caption: str
    action: int | None = None
    probability: float | None = None  # Of this action, before the update
    value: float | None = None
    td_error: float | None = None
    terminal: bool = False
    impulse: int = 0  # -1 just after an impulse to the left, and 1 to the right


class CartPanel:
    """The cart and pole to scale, the action as an arrow, and the value as a gauge."""

    @apply_style()
    def __init__(self, ax: Axes, env: gym.Env, gauge_label: str) -> None:
        self.ax = ax
        self.base_env = get_base_env(env)
        self.terminal_angle = find_terminal_angle(env)
        # Draw in a unit that lets all of it fit. It is 1 m for the default cart-pole.
        half_track = min(self.base_env.x_threshold, 10)  # Crop a longer track.
        self.unit = max(half_track / 2.4, self.base_env.length / 0.5)
        ax.set(xlim=(-3.4, 4.3), ylim=(-1.05, 1.85), aspect="equal")
        ax.set_axis_off()
        end = min(self.base_env.x_threshold / self.unit, 5)  # 5 is outside the axes.
        ax.plot([-end, end], [-0.27, -0.27], "|-", color=GREY, lw=2, ms=14, mew=2)
        self.body = Rectangle((0, -0.24), 0.6, 0.28, color=GREY)
        self.gauge = Rectangle((3.45, -0.27), 0.4, 1.4, color="black", lw=0)
        outline = Rectangle((3.45, -0.27), 0.4, 1.4, fill=False, ec=GREY, lw=2)
        for rectangle in self.body, self.gauge, outline:
            ax.add_patch(rectangle)
        add_arrow = partial(ax.arrow, 0, 0, 1, 0, length_includes_head=True, lw=0)
        self.action_arrow = add_arrow()
        self.impulse_arrow = add_arrow(color=RED)
        for arrow in self.action_arrow, self.impulse_arrow:
            arrow.set_data(width=0.11, head_width=0.3, head_length=0.22)
        (self.limits,) = ax.plot([], [], color=GREY, ls=":", lw=1.5)
        (self.pole,) = ax.plot([], [], lw=9, solid_capstyle="round", clip_on=False)
        add_text = partial(ax.text, ha="center")
        add_text(3.65, -0.62, gauge_label, size=17)
        self.value_text = add_text(3.65, 1.25, "", size=20, weight="bold")
        self.caption = add_text(0, 1.6, "", size=17)
        self.state_text = add_text(0, 1.25, "", size=14)
        self.action_text = add_text(0, -0.58, "", size=14)
        self.td_error_text = add_text(0, -0.68, "", va="top", size=15, weight="bold")
        self.artists: list[Artist] = [self.body, self.action_arrow, self.impulse_arrow]
        self.artists += [self.gauge, self.limits, self.pole]
        self.artists += [self.value_text, self.caption]
        self.artists += [self.state_text, self.action_text, self.td_error_text]
        self.update(Frame(np.zeros(4), ""), (0, 1), paused=False)

    def update(self, frame: Frame, gauge_limits: Vector, paused: bool) -> None:
        """Show one frame. The gauge is empty and full at the two gauge_limits."""
        x = frame.state[0] / self.unit
        angle = frame.state[2]
        length = 2 * self.base_env.length / self.unit
        tip_x = x + length * np.sin(angle)
        tip_y = length * np.cos(angle)
        color = RED if frame.terminal else "black"
        self.body.set_x(x - 0.3)
        self.pole.set_data([x, tip_x], [0, tip_y])
        self.pole.set_color(color)
        self.caption.set(text=frame.caption, color=color)

        if self.terminal_angle < np.pi:
            sides = length * np.array([-1.1, 0, 1.1])
            limits_x = x + sides * np.sin(self.terminal_angle)
            limits_y = abs(sides) * np.cos(self.terminal_angle)
            self.limits.set_data(limits_x, limits_y)

        direction = 1 if frame.action == 1 else -1
        self.action_arrow.set_data(x=x + 0.35 * direction, y=-0.1, dx=0.6 * direction)
        self.action_arrow.set_color(ORANGE if frame.action == 1 else BLUE)
        self.action_arrow.set_visible(frame.action is not None)
        self.impulse_arrow.set_visible(frame.impulse != 0)
        if frame.impulse:
            tail_x = tip_x - 0.9 * frame.impulse
            self.impulse_arrow.set_data(x=tail_x, y=0.9 * tip_y, dx=0.8 * frame.impulse)

        height = np.interp(frame.value or 0, gauge_limits, [0, 1.4])
        has_value = frame.value is not None and not frame.terminal
        self.gauge.set(height=height, visible=has_value)
        self.value_text.set_text(f"{frame.value:z.1f}" if has_value else "")
        text, color = format_td_error(frame, paused)
        self.td_error_text.set(text=text, color=color)
        show_details = paused and frame.action is not None
        self.state_text.set_text(format_state(frame) if show_details else "")
        self.action_text.set_text(format_action(frame) if show_details else "")


def format_state(frame: Frame) -> str:
    """Return the state's four components, with their units."""
    x, velocity, angle, angular_velocity = frame.state
    cart = f"Cart: {x:+z.2f} m, {velocity:+z.2f} m/s"
    pole = f"Pole: {angle:+z.3f} rad, {angular_velocity:+z.2f} rad/s"
    return f"{cart}     {pole}"


def format_action(frame: Frame) -> str:
    """Return the action, and the probability that the policy gave it."""
    text = "Push right" if frame.action == 1 else "Push left"
    if frame.probability is None:
        return text
    return f"{text}, with probability {frame.probability:.3f}"


def format_td_error(frame: Frame, paused: bool) -> tuple[str, str]:
    """Return the text for δ and its colour. While paused, include δ's two terms."""
    if frame.impulse and (not paused or frame.td_error is None):
        return f"Impulse to the {'right' if frame.impulse > 0 else 'left'}", RED
    if frame.td_error is None or frame.value is None:
        return "", GREY
    value = round(frame.value, 2)  # Round first, so that the displayed numbers add up.
    error = round(frame.td_error, 2)
    text, color = "As expected: ", GREY
    if error > 0:
        text, color = "Better than expected: ", GREEN
    if error < 0:
        text, color = "Worse than expected: ", RED
    if paused:
        text = f"Target r + γV(s′) = {value + error:z.2f}, V(s) = {value:.2f}\n{text}"
    return f"{text}δ = {error:+z.2f}", color


def simulate_fall_frames(env: gym.Env, step_count: int, last: Frame) -> list[Frame]:
    """Return frames in which the pole keeps falling, since 12° is hard to notice."""
    state = get_true_state(env)
    base_env = get_base_env(copy_env(env.unwrapped))
    caption = f"Terminal after {step_count} steps"  # A wrapper may have its own cause.
    if abs(state[0]) > base_env.x_threshold:
        caption += ": cart off the track"
    elif abs(state[2]) > base_env.theta_threshold_radians:
        caption += ": pole fell"
    base_env.state = state * [1, 0, 1, 1]  # The cart stops.
    base_env.force_mag = 0
    base_env.x_threshold = np.inf
    base_env.theta_threshold_radians = np.inf
    frames = []
    for _ in range(40):
        frame = Frame(state, caption, terminal=True)
        frame.value = last.value
        frame.td_error = last.td_error
        frames.append(frame)
        if abs(state[2]) < np.pi / 2:
            base_env.step(0)
            state = get_true_state(base_env)
    return frames


@dataclass
class TrainingState:
    """The data that the panels show. The dashboard keeps it up to date."""

    env: gym.Env
    policy: Network
    value: Network
    n_episodes: int
    gamma: float
    actor_critic: bool  # Only an actor-critic has δ and Monte Carlo returns to show.
    labels: tuple[str, str, str]  # For the policy sweep, the value sweep and the gauge
    rewards: list[float] = field(default_factory=list)
    returns: Vector = ()  # Empty until they are estimated for the current actor

    def predict_value(self, observation: np.ndarray) -> float:
        """Return the critic's value of one observation."""
        return float(np.asarray(self.value(observation[None]))[0, 0])

    def update_returns(self, policy: Network) -> None:
        """Estimate the Monte Carlo returns of `policy`, unless they are up to date."""
        if self.actor_critic and len(self.returns) == 0:
            self.returns = estimate_returns(self.env, policy, self.gamma)


class Demo:
    """The greedy policy, running in a copy of env with no time limit."""

    IMPULSE = 0.6  # The change in angular velocity, in rad/s
    ARROW_STEPS = 30  # How long an impulse's arrow is shown

    def __init__(self, training: TrainingState) -> None:
        self.training = training
        self.env_copy = copy_env(training.env)
        self.disturbance = np.zeros(4)
        self.arrows: list[int] = []

    def apply_impulse(self, direction: int) -> None:
        """Disturb the pole to the left (-1) or the right (1), during the next step."""
        self.disturbance[3] += self.IMPULSE * direction
        self.arrows = [direction] * self.ARROW_STEPS

    def generate_frames(self) -> Iterator[Frame]:
        """Yield a frame for each step, and reset after each termination."""
        training = self.training
        stack = get_env_stack(training.env)
        while True:
            with preserve_env_state(training.env):
                observation, _ = self.env_copy.reset()
            for step in count(1):
                probabilities = np.asarray(training.policy(observation[None]))[0]
                action = int(probabilities.argmax())
                value = training.predict_value(observation)
                caption = f"Trained policy: step {step}"
                state = get_true_state(self.env_copy)
                frame = Frame(state, caption, action, value=value)
                frame.impulse = self.arrows.pop() if self.arrows else 0
                get_base_env(self.env_copy).state = state + self.disturbance
                self.disturbance[3] = 0
                # preserve_env_state would be too slow for every step.
                with preserve_attributes(stack), isolate_global_rng(step):
                    observation, reward, terminated, _, _ = self.env_copy.step(action)
                if training.actor_critic:
                    frame.probability = float(probabilities[action])
                    td_target = float(reward)
                    if not terminated:
                        td_target += training.gamma * training.predict_value(
                            observation
                        )
                    frame.td_error = td_target - value
                yield frame
                if terminated:
                    break
            self.disturbance[3] = 0
            self.arrows = []
            yield from simulate_fall_frames(self.env_copy, step, frame)


# ---- The window


class Panels:
    """The four panels in one figure.

    A full redraw is slow, so this blits. It caches the pixels of the empty axes and of
    the plots, and draws only the artists that have changed on top of them.
    """

    SIZE = (12.8, 7.2)

    @apply_style()
    def __init__(self, figure: Figure, training: TrainingState) -> None:
        self.figure = figure
        self.canvas = cast(FigureCanvasAgg, figure.canvas)
        self.training = training
        top_right = figure.add_axes((0.63, 0.6, 0.33, 0.29))
        left = figure.add_axes((0.07, 0.09, 0.41, 0.3))
        right = figure.add_axes((0.57, 0.09, 0.41, 0.3))
        top_left = figure.add_axes((0, 0.515, 0.565, 0.385))
        env = training.env
        returns: Vector | None = [] if training.actor_critic else None
        policy_title, value_title, gauge_label = training.labels
        self.curve = LearningCurve(top_right, env, training.n_episodes)
        self.policy = Angle_policy_animation(training.policy, env, left)
        self.value = Angle_value_animation(
            training.value, env, training.gamma, returns, right, value_title
        )
        left.title.set_text(policy_title)
        self.cart = CartPanel(top_left, env, gauge_label)
        self.markers = [ax.axvline(0, color="black", lw=1.5) for ax in (left, right)]
        self.cart_artists = [*self.cart.artists, *self.markers]
        self.heading = figure.text(0.275, 0.945, "", ha="center", size=22, weight=700)
        self.key_help = figure.text(0.275, 0.905, "", ha="center", size=12, color=GREY)
        self.plot_artists = [self.heading, self.key_help, *self.curve.artists]
        self.plot_artists += self.policy.artists + self.value.artists
        self.axis_limits: tuple = ()
        if self.canvas.supports_blit:
            for artist in self.plot_artists + self.cart_artists:
                artist.set_animated(True)
            self.canvas.mpl_connect("draw_event", self.on_draw)  # Resizing redraws.

    def on_draw(self, _: Event) -> None:
        self.axes_background = self.canvas.copy_from_bbox(self.figure.bbox)
        self.cache_plots()

    def cache_plots(self) -> None:
        self.draw_artists(self.axes_background, self.plot_artists)
        self.plots_background = self.canvas.copy_from_bbox(self.figure.bbox)

    def draw_artists(self, background: object, artists: list[Artist]) -> None:
        self.canvas.restore_region(background)
        for artist in sorted(artists, key=Artist.get_zorder):
            self.figure.draw_artist(artist)

    def draw_plots(self, suffix: str = "") -> None:
        """Redraw everything but the cart. `suffix` is appended to the heading."""
        training = self.training
        episode = len(training.rewards)
        self.heading.set_text(f"Episode {episode} of {training.n_episodes}{suffix}")
        self.curve.update(training.rewards)
        self.policy.update()
        self.value.set_returns(training.returns)
        self.value.update()
        axis_limits = (self.curve.ax.axis(), self.value.ax.axis())
        if axis_limits != self.axis_limits:
            self.axis_limits = axis_limits
            self.canvas.draw()
        elif self.canvas.supports_blit:
            self.cache_plots()

    def draw_cart(self, frame: Frame, paused: bool = False) -> None:
        """Redraw the cart, and mark its pole's angle on the sweeps."""
        self.cart.update(frame, self.value.ax.get_ylim(), paused)
        for marker in self.markers:
            marker.set_xdata([frame.state[2], frame.state[2]])
        if self.canvas.supports_blit:
            self.draw_artists(self.plots_background, self.cart_artists)
        else:
            self.canvas.draw_idle()


class Playback:
    """The current frame, with the frames before it and those still to come."""

    HISTORY_LENGTH = 3000  # In frames, which is one minute

    def __init__(self) -> None:
        self.history: deque[Frame] = deque(maxlen=self.HISTORY_LENGTH)
        self.redo_stack: list[Frame] = []  # Rewound over, and so the next to show
        self.pending: Iterator[Frame] = iter([])
        self.finished = True  # No frame is left to show.

    @property
    def frame(self) -> Frame:
        """The frame to draw. Before the first one, the state is 0."""
        return self.history[-1] if self.history else Frame(np.zeros(4), "")

    def play(self, frames: Iterable[Frame]) -> None:
        """Show these frames next, in place of any that are still pending."""
        self.pending = iter(frames)
        self.finished = False

    def advance(self) -> None:
        """Go to the next frame, if there is one."""
        frame = self.redo_stack.pop() if self.redo_stack else next(self.pending, None)
        self.finished = frame is None
        if frame:
            self.history.append(frame)

    def rewind(self) -> None:
        """Go to the previous frame, if there is one."""
        if len(self.history) > 1:
            self.redo_stack.append(self.history.pop())
            self.finished = False

    def is_after_terminal_frame(self) -> bool:
        """Return whether this is a frame of a simulated fall, other than its first."""
        history = self.history
        return len(history) > 1 and history[-1].terminal and history[-2].terminal

    def step_forward(self) -> None:
        """Go forward one step. A whole simulated fall counts as its first frame."""
        self.advance()
        while self.is_after_terminal_frame() and not self.finished:
            self.advance()

    def step_backward(self) -> None:
        """Go back one step, counting as `step_forward` does."""
        while self.is_after_terminal_frame():  # A pause can begin anywhere in a fall.
            self.rewind()
        self.rewind()
        while self.is_after_terminal_frame():
            self.rewind()


class Window:
    """The panels on screen, with their key bindings and their timing.

    The cart moves in real time, whatever training is doing. There is no second thread,
    so the window is drawn only during a call of `poll` or `wait`.
    """

    FRAME_SECONDS = 1 / 33
    PLOT_SECONDS = 0.4  # Between redraws of the plots, which are slow to draw

    def __init__(self, training: TrainingState) -> None:
        with plt.rc_context({"toolbar": "None"}):
            self.figure = plt.figure(figsize=Panels.SIZE)
        self.training = training
        self.panels = Panels(self.figure, training)
        self.key_help = "Space: pause   B: back   N: next   F: full screen   Q: close"
        self.panels.key_help.set_text(self.key_help)
        self.playback = Playback()
        self.demo: Demo | None = None
        self.closed = False
        self.paused = False
        self.frame_requested = False  # N was pressed, and the frame does not exist yet.
        canvas = self.figure.canvas
        self.manager = cast(FigureManagerBase, canvas.manager)
        self.manager.set_window_title("Cart-pole")
        canvas.mpl_disconnect(cast(int, self.manager.key_press_handler_id))
        canvas.mpl_connect("key_press_event", self.on_key)
        canvas.mpl_connect("resize_event", self.on_resize)
        self.next_step_time = 0.0
        self.next_frame_time = 0.0
        self.next_plot_time = 0.0
        redraw_window(self.figure)

    def on_resize(self, _: Event) -> None:
        """Change the DPI, so that text scales with the rest of the figure."""
        pixels = np.round(self.figure.bbox.size)
        dpi = max(20, min(pixels / Panels.SIZE))
        # The tenth of a pixel stops rounding from shrinking the window.
        self.figure.set_size_inches((pixels + 0.1) / dpi, forward=False)
        self.figure.set_dpi(dpi)

    def on_key(self, event: Event) -> None:
        key = (cast(KeyEvent, event).key or "").lower()
        if key == " ":
            self.set_paused(not self.paused)
        elif key == "n" and self.paused:
            self.step_forward()
        elif key == "n":
            self.set_paused(True)
        elif key == "b":
            self.set_paused(True)
            self.playback.step_backward()
        elif key in ("left", "right"):
            self.apply_impulse(1 if key == "right" else -1)
        elif key == "f":
            self.manager.full_screen_toggle()
        elif key == "q":
            plt.close(self.figure)

    def set_paused(self, paused: bool) -> None:
        """Pause or resume both the cart and training."""
        self.paused = paused
        self.frame_requested = False
        self.next_plot_time = 0

    def step_forward(self) -> None:
        """Go forward one frame. If there is none, let training run until there is."""
        self.playback.step_forward()
        self.frame_requested = self.playback.finished

    def apply_impulse(self, direction: int) -> None:
        """Disturb the demo's pole to the left (-1) or the right (1)."""
        if not self.demo:
            return
        while self.playback.redo_stack:  # Only the newest frame can be disturbed.
            self.playback.advance()
        if not self.playback.frame.terminal:
            self.demo.apply_impulse(direction)
            self.playback.frame.impulse = direction  # Shown at once, even while paused

    def accepts_clip(self, interrupt: bool) -> bool:
        """Return whether a new clip would be shown, perhaps interrupting this one."""
        return not self.closed and (interrupt or self.playback.finished)

    def play(self, frames: Iterable[Frame]) -> None:
        """Play these frames next, and redraw the plots."""
        self.playback.play(frames)
        self.next_step_time = time.perf_counter()
        self.next_plot_time = 0

    def play_demo(self) -> None:
        """Play the trained policy, and let the arrow keys disturb it."""
        self.demo = Demo(self.training)
        self.panels.key_help.set_text(f"← →: impulse   {self.key_help}")
        self.play(self.demo.generate_frames())

    def advance_to(self, now: float) -> None:
        """Advance the playback to this time, but by at most 0.2 s."""
        if self.paused:
            self.next_step_time = now
        self.next_step_time = max(self.next_step_time, now - 0.2)
        while self.next_step_time < now:
            self.next_step_time += get_base_env(self.training.env).tau
            self.playback.advance()
        if self.frame_requested:
            self.step_forward()

    def draw(self, force_plots: bool = False) -> None:
        """Draw the current frame, and the plots if they are due or forced."""
        self.closed = not is_open(self.figure)
        if self.closed:
            return
        now = time.perf_counter()
        with defer_interrupt():
            if force_plots or (now >= self.next_plot_time and not self.frame_requested):
                self.next_plot_time = now + self.PLOT_SECONDS
                self.panels.draw_plots(" (paused)" if self.paused else "")
            self.advance_to(now)
            self.panels.draw_cart(self.playback.frame, self.paused)
            self.figure.canvas.blit()
            self.figure.canvas.flush_events()
        # A slow machine gets fewer frames, so that drawing takes a third of its time.
        seconds = time.perf_counter() - now
        self.next_frame_time = now + max(self.FRAME_SECONDS, 3 * seconds)

    def poll(self) -> None:
        """Draw a frame and process events, if a frame is due."""
        if not self.closed and time.perf_counter() >= self.next_frame_time:
            self.draw()

    def wrap_with_polling(self, function: Callable) -> Callable:
        """Return a network or policy that polls the window at each call."""

        def poll_and_call(observations: np.ndarray) -> object:
            self.poll()
            return function(observations)

        return poll_and_call

    def wait(self, deadline: float = 0, finish_clip: bool = False) -> None:
        """Keep drawing until the deadline, through any pause, and to a clip's end."""
        while not self.closed:
            now = time.perf_counter()
            playing = not self.playback.finished
            waiting = now < deadline or (finish_clip and playing)
            blocked = self.paused and (playing or not self.frame_requested)
            if not waiting and not blocked:
                return
            if self.paused and not self.frame_requested:  # The rollouts are slow.
                policy = self.wrap_with_polling(self.training.policy)
                self.training.update_returns(policy)
            self.draw()
            time.sleep(max(0, now + self.FRAME_SECONDS - time.perf_counter()))


def can_open_window() -> bool:
    """Return whether there is a display, and a GUI toolkit such as Tk."""
    _, toolkit = backend_registry.resolve_backend(plt.get_backend())
    return toolkit is not None


def can_visualize() -> bool:
    """Return whether there is a window, or a notebook that can play a GIF."""
    in_notebook = "ipykernel" in sys.modules and "spyder_kernels" not in sys.modules
    return can_open_window() or in_notebook


def describe_backend_error() -> str:
    """Return why no window can open, and how to get one."""
    in_ipython = "ipykernel" in sys.modules
    advice = "run %matplotlib tk" if in_ipython else "set MPLBACKEND=TkAgg"
    cause = f"Matplotlib's backend, {plt.get_backend()}, has no windows"
    return f"{cause}; with a display and Tk, {advice} to get one."


@contextmanager
def defer_interrupt() -> Iterator[None]:
    """Delay a Ctrl-C until the block ends. Tk would discard one while it draws."""
    if threading.current_thread() is not threading.main_thread():
        yield  # SIGINT is delivered only to the main thread.
        return
    signals: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: signals.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if signals:
        signal.raise_signal(signal.SIGINT)


def is_open(figure: Figure) -> bool:
    """Return whether the figure has not been closed."""
    # Look it up by label, since pyplot reuses a closed figure's number.
    label = str(figure.get_label() or id(figure))
    figure.set_label(label)
    return plt.fignum_exists(label)


def redraw_window(figure: Figure) -> None:
    """Redraw a figure's window, if it has one.

    This avoids `plt.pause`, which can hang if its window is closed during the pause.
    """
    if can_open_window() and is_open(figure):
        with defer_interrupt(), plt.rc_context({"figure.raise_window": False}):
            figure.show()
            figure.canvas.draw_idle()
            figure.canvas.flush_events()


def show_figures(figures: list[Figure]) -> None:
    """Show plots in a notebook, an editor's pane, or windows until they are closed."""
    file_backends = backend_registry.list_builtin(BackendFilter.NON_INTERACTIVE)
    if plt.get_backend().lower() in file_backends:
        print("The plots are not shown.", describe_backend_error())
        return
    with suppress(KeyboardInterrupt):
        with defer_interrupt():
            plt.show(block=False)
        for figure in figures:
            while can_open_window() and not plt.isinteractive() and is_open(figure):
                with defer_interrupt():
                    figure.canvas.flush_events()
                time.sleep(0.02)


# ---- The recorder


class GifRecorder:
    """The panels as a GIF: a fixed number of short clips, however long the training."""

    STRIDE = 3  # Environment steps per GIF frame

    def __init__(self, training: TrainingState) -> None:
        figure = Figure(figsize=Panels.SIZE, dpi=62.5)
        self.canvas = FigureCanvasAgg(figure)
        self.panels = Panels(figure, training)
        self.training = training
        early = [1, 2, 3, 4, 5, 6, 8, 10]  # Most of the learning is early.
        last = training.n_episodes
        later = np.geomspace(min(20, last), last, 3).round()
        self.episodes = {*early, *later}
        self.images: list[io.BytesIO] = []  # Compressed, to save memory
        self.palette = make_gif_palette()

    def render_clip(self, frames: list[Frame]) -> list[io.BytesIO]:
        """Return the encoded images of one clip."""
        buffers = []
        self.panels.draw_plots()
        for frame in frames[:: self.STRIDE]:
            self.panels.draw_cart(frame)
            pixels = np.asarray(self.canvas.buffer_rgba())
            image = Image.fromarray(pixels).convert("RGB")
            image = image.quantize(palette=self.palette, dither=Image.Dither.NONE)
            buffer = io.BytesIO()
            image.save(buffer, "GIF", optimize=False)
            buffers.append(buffer)
        return buffers

    def save(self, file: Path | io.BytesIO) -> None:
        """Write the GIF. It ends with the trained policy's response to an impulse."""
        demo = Demo(self.training)
        frames = demo.generate_frames()
        final_clip = list(islice(frames, 45))
        demo.apply_impulse(1)
        final_clip += islice(frames, 105)
        images = map(Image.open, self.images + self.render_clip(final_clip))
        next(images).save(
            file,
            "GIF",
            save_all=True,
            append_images=images,
            duration=round(1000 * self.STRIDE * get_base_env(self.training.env).tau),
            loop=0,
            optimize=True,  # Store only the pixels that change.
        )


def make_gif_palette() -> Image.Image:
    """Return one palette for all frames, so that the GIF stores only differences."""
    names = [BLUE, ORANGE, RED, GREEN, SKY, GREY, "black"]
    base_colors = np.array([to_rgb(name) for name in names])
    tints = [1 - alpha * (1 - base_colors) for alpha in np.linspace(0, 1, 16)]
    shaded_colors = base_colors / 3 + 0.867 * 2 / 3  # Under the terminal spans
    colors = np.vstack([*tints, shaded_colors])
    palette = Image.new("P", (1, 1))
    palette.putpalette((255 * colors).round().astype(np.uint8).tobytes())
    return palette


# ---- The dashboard


class Dashboard:
    """A callback, like `main.Callback`, that shows training in a window or records it.

    A notebook that has no window displays the recording instead. get_gamma returns the
    discount factor in use, and `TrainingState` explains the last two arguments.
    """

    REPLAY_STEPS = 90  # Replay only this many of an episode's last steps.
    SLOW_EPISODES = 20  # In these first ones, training waits for each fall's replay.

    def __init__(
        self,
        env: gym.Env,
        policy: Network,
        value: Network,
        n_episodes: int,
        get_gamma: Callable[[], float],
        window: bool = False,
        recording: bool = False,
        actor_critic: bool = True,
        labels: tuple[str, str, str] = (POLICY_TITLE, VALUE_TITLE, "Value"),
    ) -> None:
        self.get_gamma = get_gamma
        self.training = TrainingState(
            env, policy, value, n_episodes, get_gamma(), actor_critic, labels
        )
        self.window: Window | None = None
        self.recorder: GifRecorder | None = None
        self.inline = False
        if can_render(env, "the live view and the recording"):
            if window and can_open_window():
                self.window = Window(self.training)
            elif window:
                self.inline = can_visualize()
                print("There is no live view.", describe_backend_error())
            if recording or self.inline:
                self.recorder = GifRecorder(self.training)
        self.start_episode()

    def start_training(self) -> None:
        """Fit the value plots to the training call's gamma and initial value."""
        self.training.gamma = self.get_gamma()
        for output in self.window, self.recorder:
            if output:
                output.panels.value.set_gamma(self.training.gamma)
                output.panels.value.update()
                output.panels.axis_limits = ()  # Forces a full redraw

    def start_episode(self) -> None:
        self.frames: deque[Frame] = deque(maxlen=self.REPLAY_STEPS)
        self.step_count = 0
        self.start_time = time.perf_counter()
        self.episode = len(self.training.rewards) + 1
        self.slow = self.episode <= self.SLOW_EPISODES
        # Calling the critic on every step is slow, so do it only for what is shown.
        self.recording = self.recorder and self.episode in self.recorder.episodes
        self.replaying = self.window and self.window.accepts_clip(interrupt=self.slow)

    def on_action(self, state: np.ndarray, action: int, probability: float) -> None:
        """Store a frame for this step, if its episode will be shown."""
        is_first_step = self.episode == 1 and self.step_count == 0
        if is_first_step or self.get_gamma() != self.training.gamma:
            self.start_training()
        if self.window:
            self.window.poll()
            self.window.wait()
        self.step_count += 1
        self.training.returns = ()
        if self.recording or self.replaying:
            caption = f"Replay of episode {self.episode}, step {self.step_count}"
            value = self.training.predict_value(state)
            true_state = get_true_state(self.training.env)
            self.frames.append(Frame(true_state, caption, action, probability, value))

    def on_update(self, td_error: Any) -> None:
        """Store the TD error, if updater returned it alone or as "td_error"."""
        if isinstance(td_error, dict):
            td_error = td_error.get("td_error")
        is_number = isinstance(td_error, (float, np.floating))
        if self.frames and self.training.actor_critic and is_number:
            self.frames[-1].td_error = float(td_error)

    def on_episode_end(self, rewards: list[float], terminated: bool) -> None:
        """Store the reward sums, and show the episode that has just ended."""
        training = self.training
        training.rewards = rewards
        clip = list(self.frames)
        if clip and terminated:
            with isolate_global_rng():
                clip += simulate_fall_frames(training.env, self.step_count, clip[-1])
        if self.recorder and self.recording:
            training.update_returns(self.wrap_with_polling(training.policy))
            self.recorder.images += self.recorder.render_clip(clip)
        if self.window:
            if self.replaying:
                self.window.play(clip)
            if self.slow:
                self.window.wait(self.start_time + 0.7, finish_clip=terminated)
            elif terminated and len(rewards) <= 100:
                self.window.wait(self.start_time + 0.2)
        self.start_episode()

    def estimate_returns(self, env: gym.Env, policy: Network, gamma: float) -> Vector:
        """Estimate the Monte Carlo returns, and keep them for the value plots."""
        policy = self.wrap_with_polling(policy)
        self.training.returns = estimate_returns(env, policy, gamma)
        return self.training.returns

    def wrap_with_polling(self, function: Callable) -> Callable:
        """Return a network or policy that keeps any window responsive."""
        return self.window.wrap_with_polling(function) if self.window else function

    def flush(self) -> None:
        """Draw the final plots in the window, or display the GIF in the notebook."""
        if self.window:
            self.window.draw(force_plots=True)
        if self.inline:
            from IPython import display  # Installed wherever there is a notebook

            buffer = io.BytesIO()
            self.save_recording(buffer)
            display.display(display.Image(buffer.getvalue(), format="gif"))
            self.inline = False

    def start_demo(self, rewards: list[float]) -> None:
        """After training or reloading, let the greedy policy run in the window."""
        self.training.rewards = rewards
        if self.window:
            self.window.play_demo()
        self.flush()

    def save_recording(self, file: Path | io.BytesIO) -> None:
        """Write the recording as a GIF."""
        assert self.recorder, "this Dashboard was created with recording=False"
        self.training.update_returns(self.wrap_with_polling(self.training.policy))
        self.recorder.save(file)

    def show_figures(self, figures: list[Figure]) -> None:
        """Run the demo until the window closes. With no window, show the figures."""
        with suppress(KeyboardInterrupt):
            if self.window and is_open(self.window.figure):
                for figure in figures:
                    plt.close(figure)
                self.window.wait(np.inf)
            else:
                show_figures(figures)
