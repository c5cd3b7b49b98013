"""Train many seeds of main.py, and draw its learning curves and its ablation.

Run `python figures/study.py`, or add `--seeds 2` for a quick look.
"""

import argparse
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import experiment  # First, since it makes main.py importable

# isort: split
import gymnasium as gym
import keras
import matplotlib.pyplot as plt
import numpy as np
from experiment import Experiment, Run, ends_above_threshold
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import animation
import main
from main import DEFAULT, PRINTED

FIGURES = experiment.ROOT / "figures"
TWO_CORRECTIONS = replace(PRINTED, zero_after_fall=True, constant_target=True)
# Add a line here to try a recipe of your own.
VARIANTS = {
    "Default": DEFAULT,
    "Nonzero terminal value": replace(DEFAULT, zero_after_fall=False),
    "Residual gradient": replace(DEFAULT, constant_target=False),
    "Clipped critic": replace(DEFAULT, clip_critic=True),
    "The lecture's Adam": replace(
        DEFAULT,
        policy_rate=0.001,
        value_rate=0.001,
        adam_epsilon=1e-7,
        critic_epsilon_factor=1,
        amsgrad=False,
    ),
    "Unscaled inputs": replace(DEFAULT, scale_inputs=False),
    "Unscaled output bias": replace(DEFAULT, bias_scale=1),
    "Keras's initializers": replace(DEFAULT, fair_actor=False, optimistic_critic=False),
    "All three corrections only": replace(TWO_CORRECTIONS, clip_critic=False),
    "First two corrections only": TWO_CORRECTIONS,
    "As printed": PRINTED,
}
CURVE_COLORS = {"Default": animation.BLUE, "As printed": animation.ORANGE}
EARLY_EPISODES = range(6, 11)  # The critic's bias is measured after each of these.


@dataclass
class Job:
    name: str
    seed: int
    n_episodes: int


@dataclass
class Result:
    lengths: list[int]  # Of each episode
    early_bias: float
    final_bias: float


type Results = dict[str, list[Result]]


def compute_returns(rewards: list[float], gamma: float) -> list[float]:
    """Return the discounted return from each step of an episode."""
    returns = []
    total = 0.0
    for reward in reversed(rewards):
        total = reward + gamma * total
        returns.append(total)
    return returns[::-1]


def estimate_bias(env: gym.Env, actor: keras.Model, critic: keras.Model) -> float:
    """Return the mean of V(s) minus the return that follows s, over 20 rollouts."""
    sample_actions = animation.make_sampling_policy(main.compiled(actor))
    predict_values = main.compiled(critic)
    values = []  # A row for each step, and a column for each rollout

    def policy(observations: np.ndarray) -> np.ndarray:
        values.append(predict_values(observations)[:, 0])
        return sample_actions(observations)

    # A truncation is no termination, so continue, to get the return from step 500 too.
    gamma = main.get_gamma(critic)
    max_steps = 500 + animation.get_rollout_length(gamma)
    with animation.preserve_env_state(env):
        env_copies = [animation.copy_env(env, seed) for seed in range(20)]
        observations = np.array([env_copy.reset()[0] for env_copy in env_copies])
        rollouts = animation.run_rollouts(policy, env_copies, observations, max_steps)
    errors = []
    for rewards, estimates in zip(rollouts, np.transpose(values), strict=True):
        returns = compute_returns(rewards, gamma)[:500]
        errors.extend(estimates[: len(returns)] - returns)
    return float(np.mean(errors))


class BiasLogger(main.Callback):
    """Estimates the critic's bias after each of EARLY_EPISODES."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.biases: list[float] = []

    def on_episode_end(self, rewards: list[float], terminated: bool) -> None:
        if len(rewards) in EARLY_EPISODES:
            run = self.run
            self.biases.append(estimate_bias(run.env, run.actor, run.critic))


def train_job(job: Job) -> Result:
    """Train one recipe on one seed. With no learning curve, stop at the threshold."""
    stop = job.name not in CURVE_COLORS
    variant = Experiment(job.n_episodes, VARIANTS[job.name], stop_at_threshold=stop)
    run = Run(variant, job.seed)
    logger = BiasLogger(run)
    run.train(logger)
    early_bias = float(np.mean(logger.biases or np.nan))
    final_bias = estimate_bias(run.env, run.actor, run.critic)
    return Result(run.lengths, early_bias, final_bias)


def train_all(seed_count: int, n_episodes: int, worker_count: int) -> Results:
    """Train every recipe. Those with no learning curve get a quarter of the seeds."""
    jobs = []
    for name in VARIANTS:
        count = seed_count if name in CURVE_COLORS else (seed_count + 3) // 4
        jobs += [Job(name, experiment.FIRST_SEED + i, n_episodes) for i in range(count)]
    results: Results = {name: [] for name in VARIANTS}
    outputs = experiment.map_in_parallel(train_job, jobs, min(worker_count, len(jobs)))
    for index, result in enumerate(outputs):
        job = jobs[index]
        results[job.name].append(result)
        print(
            f"{index + 1}/{len(jobs)}  {job.name}, seed {job.seed}:",
            f"the last 20 episodes average {np.mean(result.lengths[-20:]):.0f} steps",
            flush=True,
        )
    return results


def print_table(results: Results) -> None:
    print(f"\n{'':27}{'Seeds':18}{'Median to reach':20}Median absolute bias")
    print(f"{'':27}Total Reach  Hold  Episodes     Steps     Early      Final")
    for name, runs in results.items():
        episodes = [experiment.count_episodes_to_threshold(x.lengths) for x in runs]
        steps = [experiment.count_steps_to_threshold(run.lengths) for run in runs]
        reach_count = np.isfinite(episodes).sum()
        holds = [ends_above_threshold(run.lengths) for run in runs]
        hold_count = str(sum(holds)) if name in CURVE_COLORS else "-"
        early_bias = np.median([abs(run.early_bias) for run in runs])
        final_bias = np.median([abs(run.final_bias) for run in runs])
        print(
            f"{name:26} {len(runs):5} {reach_count:5} {hold_count:>5}",
            f"{np.median(episodes):9.1f} {np.median(steps):9.0f}",
            f"{early_bias:9.1f} {final_bias:10.1f}",
        )


@animation.apply_style()
def plot_curves(results: Results) -> Figure:
    ax = animation.create_axes()
    for name, color in CURVE_COLORS.items():
        means = [animation.compute_moving_average(run.lengths) for run in results[name]]
        low, median, high = np.percentile(means, [10, 50, 90], axis=0)
        episodes = np.arange(1, len(median) + 1)
        ax.plot(episodes, median, color=color, lw=3, label=name)
        ax.fill_between(episodes, low, high, color=color, alpha=0.25, lw=0)
    episodes, logged = np.loadtxt(FIGURES / "lecture_rewards.csv", delimiter=",").T
    logged = animation.compute_moving_average(logged)
    ax.plot(episodes, logged, "k--", label="Picone's logged run")
    ax.set(xlabel="Episode", ylabel="Episode length (mean of 20)", ylim=(0, None))
    animation.add_title_and_legend(ax, f"Median and middle 80% of {len(means)} seeds")
    return animation.get_figure(ax)


def draw_bar(ax: Axes, name: str, width: float, label: str) -> None:
    """Draw one recipe's labelled bar."""
    bar = ax.barh(name, width, color=CURVE_COLORS.get(name, animation.GREY))
    ax.bar_label(bar, [label], padding=4)


@animation.apply_style()
def plot_ablation(results: Results) -> Figure:
    figure, (left, middle, right) = plt.subplots(
        1, 3, figsize=(12, 5.5), sharey=True, layout="constrained"
    )
    for name, runs in results.items():
        episodes = [experiment.count_episodes_to_threshold(x.lengths) for x in runs]
        reach_count = np.isfinite(episodes).sum()
        percentage = 100 * reach_count / len(runs)
        draw_bar(left, name, percentage, f"{reach_count}/{len(runs)}")
        median = np.median(episodes)
        if median < np.inf:
            draw_bar(middle, name, median, f"{median:g}")
        else:
            draw_bar(middle, name, 0, "Not reached")
        bias = np.median([abs(run.early_bias) for run in runs])
        draw_bar(right, name, bias, f"{bias:,.0f}")
    left.set_xlabel("Seeds that reach\nthe threshold (%)")
    left.set(xlim=(0, 140), xticks=[0, 50, 100])
    middle.set_xlabel("Median episodes\nto reach it")
    middle.margins(x=0.3)
    early = f"{EARLY_EPISODES[0]} to {EARLY_EPISODES[-1]}"
    right.set_xlabel(f"Critic's bias (log scale)\nin episodes {early}")
    right.set_xscale("symlog", linthresh=1)
    right.set(xlim=(0, 1e5), xticks=[])
    right.minorticks_off()
    left.invert_yaxis()
    figure.suptitle("Ablation: the effect of leaving out each change", weight="bold")
    return figure


def run_study() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    workers = experiment.WORKER_COUNT
    parser.add_argument("--seeds", type=int, default=20, help="a quarter for ablations")
    parser.add_argument("--episodes", type=int, default=main.n_episodes)
    parser.add_argument("--output-dir", type=Path, default=FIGURES, help="for plots")
    parser.add_argument("--workers", type=int, default=workers, help="about 1 GB each")
    flags = parser.parse_args()
    for name in "seeds", "episodes", "workers":
        if getattr(flags, name) < 1:
            parser.error(f"--{name} must be at least 1, got {getattr(flags, name)}")
    render_error = animation.get_render_error(main.env)
    if render_error:
        sys.exit(f"Error: this study needs copies of a cart-pole, but {render_error}")
    curves_path = flags.output_dir / "learning_curves.png"
    ablation_path = flags.output_dir / "ablation.png"
    main.check_writable([curves_path, ablation_path])

    results = train_all(flags.seeds, flags.episodes, flags.workers)
    print_table(results)
    curves = plot_curves(results)
    ablation = plot_ablation(results)
    main.save_files({curves_path: curves.savefig, ablation_path: ablation.savefig})


if __name__ == "__main__":
    run_study()
