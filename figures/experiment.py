"""Train main.py with a student's edits, on many seeds. The other scripts share this."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import main  # First, since it configures TensorFlow

# isort: split
import gymnasium as gym
import numpy as np

import animation

FIRST_SEED = 100  # No hyperparameter was tuned on a seed from here up.
THRESHOLD = 475  # An episode length, so that it suits any reward
WORKER_COUNT = min(4, os.cpu_count() or 1)


def count_episodes_to_threshold(lengths: Sequence[float], window: int = 20) -> float:
    """Return the first episode at which the last `window` lengths average THRESHOLD."""
    means = animation.compute_moving_average(lengths, window)[window - 1 :]
    passed = means >= THRESHOLD
    return int(passed.argmax()) + window if passed.any() else np.inf


def count_steps_to_threshold(lengths: Sequence[float]) -> float:
    """Return the steps in the episodes that count_episodes_to_threshold counts."""
    episode_count = count_episodes_to_threshold(lengths)
    return sum(lengths[: int(episode_count)]) if episode_count < np.inf else np.inf


def ends_above_threshold(lengths: Sequence[float]) -> bool:
    """Return whether the last 50 lengths average at least THRESHOLD."""
    return bool(np.mean(lengths[-50:]) >= THRESHOLD)


@dataclass
class Experiment:
    """A variant of main.py, and how long to train it."""

    n_episodes: int
    recipe: main.Recipe = field(default_factory=main.Recipe)
    wrapper: Callable[[gym.Env], gym.Env] | None = None
    gamma: float | None = None
    edits: dict[str, str] = field(default_factory=dict)  # Replacements in the source
    stop_at_threshold: bool = False
    custom_loop: bool = False  # True bypasses train_policy_value_networks.
    script: str = "main.py"

    def load_script(self) -> Any:
        """Return a new module that holds the edited script."""
        source = (ROOT / self.script).read_text("utf-8")
        for old, new in self.edits.items():
            if old not in source:
                raise ValueError(f"{self.script} does not contain {old!r}")
            source = source.replace(old, new)
        script: Any = ModuleType(Path(self.script).stem)
        exec(source, vars(script))
        script.programs = main.programs  # Compile each graph once per process.
        script.as_printed = False  # Or the setting would replace every recipe.
        if self.wrapper:
            script.env = self.wrapper(script.env)
        return script


class Run(main.Callback):
    """One seed of an experiment: its networks, and a log of its training."""

    def __init__(self, experiment: Experiment, seed: int) -> None:
        self.experiment = experiment
        self.seed = seed
        self.script = experiment.load_script()
        self.script.DEFAULT = experiment.recipe
        self.env = self.script.env
        self.actor, self.critic = self.script.new_networks(seed)
        self.lengths: list[int] = []
        self.step_count = 0
        self.diverged = False

    def on_update(self, td_error: float) -> None:
        self.step_count += 1

    def on_episode_end(self, rewards: list[float], terminated: bool) -> bool:
        self.lengths.append(self.step_count)
        self.step_count = 0
        reached = count_episodes_to_threshold(self.lengths) < np.inf
        return reached and self.experiment.stop_at_threshold

    def train(self, *callbacks: main.Callback) -> None:
        """Train the networks. After a divergence, each episode has length 0."""
        n_episodes = self.experiment.n_episodes
        try:
            if self.experiment.custom_loop:
                self.train_in_custom_loop()
            else:
                self.script.train_policy_value_networks(
                    self.env,
                    self.actor,
                    self.critic,
                    self.script.updater,
                    n_episodes,
                    self.experiment.gamma,
                    seed=self.seed,
                    callbacks=[self, *callbacks],
                )
        except (FloatingPointError, ValueError) as error:
            if isinstance(error, ValueError) and "NaN" not in str(error):
                raise
            self.diverged = True
            self.lengths += [0] * (n_episodes - len(self.lengths))

    def train_in_custom_loop(self) -> None:
        """Train as a user's own loop would, and so with no initial value."""
        predict = main.compiled(main.predict_single)
        update = main.compiled(self.script.updater)
        rng = np.random.default_rng(self.seed)
        self.env.reset(seed=self.seed)
        for _ in range(self.experiment.n_episodes):
            state, _ = self.env.reset()
            terminated = truncated = False
            while not (terminated or truncated):
                action = rng.choice(2, p=predict(self.actor, state))
                state_next, reward, terminated, truncated, _ = self.env.step(action)
                transition = state, action, state_next, reward, main.gamma, terminated
                self.on_update(update(self.actor, self.critic, *transition))
                state = state_next
            if self.on_episode_end([], terminated):
                break


def ignore_interrupt() -> None:
    """Leave Ctrl-C to the parent process, which then terminates its workers."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def map_in_parallel(
    function: Callable, jobs: Iterable, worker_count: int = WORKER_COUNT
) -> Iterator:
    """Yield function(job) for each job, in order."""
    # TensorFlow cannot be forked, and never frees a program, so workers are spawned
    # and replaced.
    context = multiprocessing.get_context("spawn")
    with context.Pool(worker_count, ignore_interrupt, maxtasksperchild=40) as pool:
        yield from pool.imap(function, jobs)
