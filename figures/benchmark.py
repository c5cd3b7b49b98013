"""Measure speed and memory: `python figures/benchmark.py [part ...]`, with no load.

edits    episodes to reach the threshold (at most 150) under common edits, on 10 seeds
step     one training step: compiled, eager, and with no update
race     main.py against Stable-Baselines3's tuned PPO
q-race   q_learning.py's steps per second against its tuned DQN
window   the frame rate, and its cost to training (needs a display, or xvfb-run)
sizes    each feature's time and memory at 30, 300 and 3,000 episodes
loop     time and memory over many runs, each with new networks
q-seeds  the Q-learning experiment on 10 seeds, by default and as printed
"""

import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import experiment  # First, since it makes main.py importable

# isort: split
import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from experiment import FIRST_SEED, ROOT, Experiment, Run
from homework import NoisyReward, ShapedReward, UprightReward, scale_reward

import animation
import main

MAIN = ROOT / "main.py"
Q_LEARNING = ROOT / "q_learning.py"
PEER = ROOT / "figures/peer.py"
MEGABYTES_PER_RSS_UNIT = (1 if sys.platform == "darwin" else 1024) / 1e6
RACE_SEEDS = range(FIRST_SEED, FIRST_SEED + 5)
SEEDS = range(FIRST_SEED, FIRST_SEED + 10)

# ---- Sample efficiency under edits

HIDDEN_LAYER = '    model.add(keras.layers.Dense(n_hidden, activation="relu"))\n'
BIAS_SCALE = "    bias_scale = get_recipe().bias_scale\n"
LAYER_NORMALIZATION = "    model.add(keras.layers.LayerNormalization())\n"
until_threshold = partial(Experiment, 150, stop_at_threshold=True)
EDITS = {
    "None": until_threshold(),
    "tanh in both networks": until_threshold(edits={'"relu"': '"tanh"'}),
    "gamma = 0.9": until_threshold(gamma=0.9),
    "Reward times 10": until_threshold(wrapper=partial(scale_reward, factor=10)),
    "Reward times 0.1": until_threshold(wrapper=partial(scale_reward, factor=0.1)),
    "Reward noise of SD 1": until_threshold(wrapper=NoisyReward),
    "A second hidden layer": until_threshold(edits={HIDDEN_LAYER: 2 * HIDDEN_LAYER}),
    "AdamW": until_threshold(edits={"optimizers.Adam": "optimizers.AdamW"}),
    "A custom loop": until_threshold(custom_loop=True),
    "Reward times 100": until_threshold(wrapper=partial(scale_reward, factor=100)),
    "Reward within 2 degrees": until_threshold(wrapper=UprightReward),
    "NormalizeReward": until_threshold(wrapper=gym.wrappers.NormalizeReward),
    "0, and -100 at the end": until_threshold(
        wrapper=partial(ShapedReward, step=0, terminal=-100)
    ),
    "sutton_barto_reward": until_threshold(
        edits={'"CartPole-v1"': '"CartPole-v1", sutton_barto_reward=True'}
    ),
    "sigmoid in both networks": until_threshold(edits={'"relu"': '"sigmoid"'}),
    "Critic LayerNormalization": until_threshold(
        edits={BIAS_SCALE: LAYER_NORMALIZATION + BIAS_SCALE}
    ),
}


def train_edit(job: tuple[str, int]) -> list[int]:
    """Return the episode lengths of one of EDITS, on one seed."""
    name, seed = job
    run = Run(EDITS[name], seed)
    run.train()
    return run.lengths


def benchmark_edits() -> None:
    jobs = [(name, seed) for name in EDITS for seed in SEEDS]
    outputs = experiment.map_in_parallel(train_edit, jobs)
    print(f"{'Edit':26} Reach  Median episodes  Median steps  Each seed's episodes")
    for name in EDITS:
        runs = list(islice(outputs, len(SEEDS)))
        episodes = [experiment.count_episodes_to_threshold(run) for run in runs]
        steps = [experiment.count_steps_to_threshold(run) for run in runs]
        medians = f"{np.median(episodes):16g} {np.median(steps):13.0f} "
        reach_count = np.isfinite(episodes).sum()
        print(f"{name:26} {reach_count:5}", medians, *episodes, flush=True)


# ---- Time and memory


def start_python(*arguments: object, cwd: str | None = None) -> subprocess.Popen:
    """Start Python with these arguments, no display, and its stdout in a pipe."""
    variables = os.environ | {"MPLBACKEND": "agg", "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=cwd, env=variables, stdout=subprocess.PIPE, text=True
    )


def read_episodes(*arguments: object) -> Generator[tuple[float, float, float]]:
    """Yield each episode's reward sum, and the steps and seconds since the start."""
    start_time = time.perf_counter()
    step_count = 0.0
    with start_python(*arguments) as process:
        try:
            for line in process.stdout or []:
                match = re.search(r"Reward sum: (\S+)(?: steps (\d+))?", line)
                if match:
                    reward = float(match[1])
                    step_count = float(match[2] or step_count + reward)
                    yield reward, step_count, time.perf_counter() - start_time
        finally:
            process.kill()


def measure_step_rates(*arguments: object, first: int, last: int) -> np.ndarray:
    """Return steps per second, without and with q_learning.py's evaluations."""
    samples = []
    with closing(read_episodes(*arguments)) as episodes:
        for episode, (_, step_count, seconds) in enumerate(episodes, 1):
            follows_evaluation = arguments[0] == Q_LEARNING and episode % 50 == 1
            if step_count >= first:
                samples.append((step_count, seconds, follows_evaluation))
            if step_count >= last:
                break
    steps, durations, _ = np.diff(samples, axis=0).T
    is_training = np.array(samples)[1:, 2] == 0
    training_rate = steps[is_training].sum() / durations[is_training].sum()
    return np.array([training_rate, steps.sum() / durations.sum()])


NO_UPDATE_SCRIPT = f"""
import sys; sys.path.insert(0, {str(ROOT)!r})
import main
networks = main.new_networks(0)
main.train_policy_value_networks(main.env, *networks, main.updater, 40)
main.eager = True
main.train_policy_value_networks(main.env, *networks, lambda *step: 0.0, print_=True)
"""


def benchmark_step() -> None:
    compiled, _ = measure_step_rates(MAIN, "--no-save", first=5000, last=45_000)
    eager, _ = measure_step_rates(MAIN, "--no-save", "--eager", first=50, last=600)
    print(f"A step: compiled {1e6 / compiled:.0f} us, eager {1e6 / eager:.0f} us")
    print(f"That is {compiled / eager:.0f} times.")
    no_update, _ = measure_step_rates("-c", NO_UPDATE_SCRIPT, first=5000, last=45_000)
    print(f"With no update, a step takes {compiled / no_update:.0%} as long.")


def measure_milestones(*arguments: object) -> list[float]:
    """Return the episodes, steps and seconds to reach, and then those to solve."""
    rewards = []
    milestones = {20: [np.inf] * 3, 100: [np.inf] * 3}
    with closing(read_episodes(*arguments)) as episodes:
        for episode, (reward, step_count, seconds) in enumerate(episodes, 1):
            rewards.append(reward)
            for window in milestones:
                if experiment.count_episodes_to_threshold(rewards, window) == episode:
                    milestones[window] = [episode, step_count, seconds]
            if milestones[100][0] < np.inf:
                break
    return milestones[20] + milestones[100]


def check_peer_installed() -> None:
    if not importlib.util.find_spec("stable_baselines3"):
        sys.exit('Error: this needs Stable-Baselines3; run pip install -e ".[race]"')


def benchmark_race() -> None:
    check_peer_installed()
    agents = {"main.py": (MAIN, "--no-save", "--seed"), "PPO, tuned": (PEER, "ppo")}
    runs = []
    for seed in RACE_SEEDS:  # Interleaved, so that varying load affects both alike
        runs.append([measure_milestones(*agent, seed) for agent in agents.values()])
    medians = np.median(runs, axis=0)
    headings = [f"{name}: episodes   steps seconds" for name in ("Reach", "Solve")]
    print(f"{'Median of 5':14}", *headings)
    for name, row in zip(agents, medians, strict=True):
        print(f"{name:14}", (2 * "{:15.0f} {:7.0f} {:7.1f} ").format(*row))
    print("main.py as a fraction of PPO:", *np.round(medians[0] / medians[1], 3))


def benchmark_q_race() -> None:
    check_peer_installed()
    measure = partial(measure_step_rates, first=2000, last=15_000)
    rates = []
    for seed in RACE_SEEDS:
        q_rates = measure(Q_LEARNING, "--no-save", "--seed", seed)
        rates.append([*q_rates, measure(PEER, "dqn", seed)[0]])
    training, overall, dqn = np.median(rates, axis=0)
    print(f"Training steps per second: q_learning.py {training:.0f}, DQN {dqn:.0f}")
    print(f"  q_learning.py with its evaluations: {overall:.0f}")


class ResumedDashboard(main.Callback):
    """Forwards to a dashboard, as if earlier episodes had preceded this training."""

    def __init__(self, dashboard: animation.Dashboard, earlier_count: int) -> None:
        self.dashboard = dashboard
        self.earlier = np.random.default_rng(0).uniform(10, 500, earlier_count).tolist()
        dashboard.on_episode_end(self.earlier, False)

    def on_action(self, state: np.ndarray, action: int, probability: float) -> None:
        self.dashboard.on_action(state, action, probability)

    def on_update(self, td_error: float) -> None:
        self.dashboard.on_update(td_error)

    def on_episode_end(self, rewards: list[float], terminated: bool) -> None:
        self.dashboard.on_episode_end(self.earlier + rewards, terminated)


def benchmark_window() -> None:
    """Train in a window, with 30 or 3,000 episodes already on the learning curve."""
    if not animation.can_open_window():
        sys.exit("Error: no display; run xvfb-run python figures/benchmark.py window")
    networks = main.new_networks(0)
    train = partial(main.train_policy_value_networks, main.env, *networks, main.updater)
    train(40)

    def measure_step_seconds(*callbacks: main.Callback) -> float:
        start_time = time.perf_counter()
        _, _, rewards = train(50, callbacks=callbacks)
        return (time.perf_counter() - start_time) / sum(rewards)

    baseline = measure_step_seconds()
    dashboard = main.create_dashboard(main.env, *networks, 3200)
    window = dashboard.window
    assert window
    draw = window.draw
    frames = []

    def draw_timed(force_plots: bool = False) -> None:
        start_time = time.perf_counter()
        draw(force_plots)
        frames.append((start_time, time.perf_counter() - start_time))

    for earlier_count in 30, 3000:
        callback = ResumedDashboard(dashboard, earlier_count)
        frames.clear()
        with patch.object(window, "draw", draw_timed):
            step_seconds = measure_step_seconds(callback)
        start_times, durations = np.transpose(frames[5:])  # Skip the compilation.
        frame_rate = 1 / np.diff(start_times).mean()
        print(
            f"Episode {earlier_count}: {frame_rate:.1f} frames per second,",
            f"{1e3 * np.median(durations):.1f} ms median,",
            f"{1e3 * durations.mean():.1f} ms mean,",
            f"{len(window.figure.findobj())} artists;",
            f"training takes {step_seconds / baseline:.2f} times as long",
        )
    plt.close(window.figure)


def benchmark_loop() -> None:
    import resource  # Not on Windows

    for seed in range(1, 161):
        start_time = time.perf_counter()
        networks = main.new_networks(seed)
        main.train_policy_value_networks(main.env, *networks, main.updater, 1)
        if seed in (1, 10, 40, 160):
            seconds = time.perf_counter() - start_time
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            megabytes = peak * MEGABYTES_PER_RSS_UNIT
            print(f"Call {seed}: {seconds:.2f} s, peak {megabytes:.0f} MB")


# A child inherits its parent's peak memory, so put a small process in between.
PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def measure_process(cwd: str, *arguments: object) -> str:
    """Return a script's total seconds, its span of training, and its peak memory."""
    start_time = time.perf_counter()
    times = []
    with start_python("-c", PEAK_MEMORY_SCRIPT, *arguments, cwd=cwd) as process:
        for line in process.stdout or []:
            if line.startswith("Episode"):
                times.append(time.perf_counter() - start_time)
    megabytes = int(line) * MEGABYTES_PER_RSS_UNIT
    span = f" (episodes from {times[0]:.1f} s to {times[-1]:.1f} s)" if times else ""
    return f"{time.perf_counter() - start_time:.1f} s{span}, {megabytes:.0f} MB"


def benchmark_sizes() -> None:
    with tempfile.TemporaryDirectory() as directory:
        measure = partial(measure_process, directory)
        for n_episodes in 30, 300, 3000:
            print(f"{n_episodes} episodes")
            print("  train ", measure(MAIN, "--episodes", n_episodes))
            print("  reload", measure(MAIN, "--no-retrain"))
            summary = measure(MAIN, "--episodes", n_episodes, "--record", "run.gif")
            byte_count = Path(directory, "run.gif").stat().st_size
            print(f"  record {summary}; GIF {byte_count / 1e6:.2f} MB")
        print("q_learning.py", measure(Q_LEARNING))


def run_q_learning(flags: tuple) -> tuple[bool, bool, bool, float]:
    """Return whether it is perfect by 150, from 300 and as saved; and its score."""
    output, _ = start_python(Q_LEARNING, "--no-save", *flags).communicate()
    rows = re.findall(r"(?m)^ +(\d+|Best network) +(\S+) +\S+ +(\d+)", output)
    is_perfect = {name: completed == "100" for name, _, completed in rows}
    by_150 = any(is_perfect[str(episode)] for episode in range(0, 151, 50))
    from_300 = all(is_perfect[str(episode)] for episode in range(300, 601, 50))
    return by_150, from_300, is_perfect["Best network"], float(rows[-2][1])


def benchmark_q_seeds() -> None:
    for recipe_flag in "--no-as-printed", "--as-printed":
        jobs = [(recipe_flag, "--seed", seed) for seed in SEEDS]
        with ThreadPoolExecutor(experiment.WORKER_COUNT) as pool:
            results = np.array(list(pool.map(run_q_learning, jobs)))
        by_150, from_300, saved = results[:, :3].sum(axis=0).astype(int)
        print(f"{recipe_flag}: seeds of 10 that complete all 100 evaluation episodes")
        print(
            f"  by episode 150: {by_150}; always from 300: {from_300}; saved: {saved}"
        )
        print(f"  median score after 600 episodes: {np.median(results[:, 3]):.0f}")


PARTS = {
    "edits": benchmark_edits,
    "step": benchmark_step,
    "race": benchmark_race,
    "q-race": benchmark_q_race,
    "window": benchmark_window,
    "sizes": benchmark_sizes,
    "loop": benchmark_loop,
    "q-seeds": benchmark_q_seeds,
}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(PARTS):
        sys.exit(__doc__)
    for part in sys.argv[1:] or PARTS:
        print(f"== {part}", flush=True)
        PARTS[part]()
