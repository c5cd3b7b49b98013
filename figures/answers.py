"""Check the README's explanations: `python figures/answers.py [topic ...]`.

Each experiment is a script with a student's edits, on seeds 0 to 9. A topic has
experiments that show an effect, and experiments that remove its stated cause.
"""

import io
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import experiment  # First, since it makes main.py importable

# isort: split
import controller
import numpy as np
from experiment import Experiment, Run
from homework import PositionPenalty, ShapedReward

import animation
import main
from main import PRINTED, Recipe

SEEDS = range(10)
type Metrics = dict[str, float]

# ---- Metrics. Each function trains one seed of an experiment.


def summarize_learning(run: Run) -> Metrics:
    return {
        "Episodes to reach": experiment.count_episodes_to_threshold(run.lengths),
        "Length, last 20": float(np.mean(run.lengths[-20:])),
        "Diverged": run.diverged,
    }


def measure_learning(variant: Experiment, seed: int) -> Metrics:
    run = Run(replace(variant, stop_at_threshold=True), seed)
    run.train()
    return summarize_learning(run)


def measure_value_plot(variant: Experiment, seed: int) -> Metrics:
    run = Run(variant, seed)
    run.train()
    angles = animation.get_rollout_angles(run.env)
    gamma = main.get_gamma(run.critic)
    returns = animation.estimate_returns(run.env, main.compiled(run.actor), gamma)
    values = run.critic(animation.make_angle_states(angles)).numpy()[:, 0]
    return summarize_learning(run) | {
        "Value, upright": values[10],
        "Value, outermost": values[[0, -1]].mean(),
        "Return, upright": returns[10],
        "Return, outermost": returns[[0, -1]].mean(),
    }


class ValueLogger(main.Callback):
    """Logs the values of the upright state and of each episode's last state."""

    def __init__(self, run: Run) -> None:
        self.env = run.env
        self.predict = partial(main.compiled(main.predict_single), run.critic)
        self.values: list[tuple[float, float]] = []

    def on_episode_end(self, rewards: list[float], terminated: bool) -> None:
        (upright,) = self.predict(np.zeros(4))
        (last,) = self.predict(animation.get_true_state(self.env))
        self.values.append((upright, last if terminated else np.nan))


def measure_terminal_values(variant: Experiment, seed: int) -> Metrics:
    """Include V(upright) - V(terminal state), averaged over 50 episodes."""
    run = Run(variant, seed)
    logger = ValueLogger(run)
    run.train(logger)
    upright, terminal = np.transpose(logger.values)
    differences = np.ma.masked_invalid(upright - terminal)
    metrics = summarize_learning(run)
    for end in 50, 150, 300, 600:
        if end <= len(upright):
            metrics[f"V(upright) at {end}"] = upright[end - 1]
            mean = differences[end - 50 : end].mean()
            metrics[f"Difference by {end}"] = float(np.ma.filled(mean, np.nan))
    return metrics


class TransitionLogger(main.Callback):
    """Logs each step's V(s) and TD error."""

    def __init__(self, run: Run) -> None:
        self.predict = partial(main.compiled(main.predict_single), run.critic)
        self.values: list[float] = []
        self.td_errors: list[float] = []

    def on_action(self, state: np.ndarray, action: int, probability: float) -> None:
        self.values.extend(self.predict(state))

    def on_update(self, td_error: float) -> None:
        self.td_errors.append(td_error)


def measure_first_episode(variant: Experiment, seed: int) -> Metrics:
    run = Run(variant, seed)
    logger = TransitionLogger(run)
    run.train(logger)
    values = np.array(logger.values)
    values_next = (logger.td_errors + values - 1) / main.gamma
    return {
        "Terminal TD error": logger.td_errors[-1],
        "V(s) - last V(s')": np.abs(values[1:] - values_next[:-1]).max(),
    }


def measure_gains(variant: Experiment, seed: int) -> Metrics:
    run = Run(variant, seed)
    run.train()
    gains = controller.compute_gains(run.actor, run.env)
    _, distance = controller.score_policy(main.greedy(run.actor), run.env, seed)
    return summarize_learning(run) | {
        "Mean |x|": distance,
        "Position gain": gains[0],
    }


def measure_q_learning(variant: Experiment, seed: int) -> Metrics:
    script = variant.load_script()
    script.seed = seed
    script.n_episodes = variant.n_episodes
    network = script.create_network()
    evaluator = script.Evaluator(network, script.greedy(network))
    with redirect_stdout(io.StringIO()):
        script.train_q_network(network, script.updater, [evaluator])
    perfect = [result.games for result in evaluator.table if result.completed == 100]
    return {
        "First perfect": min(perfect, default=np.inf),
        "Last score": evaluator.table[-1].mean,
    }


# ---- Experiments


def shape_reward(**arguments: Any) -> Callable:
    return partial(ShapedReward, **arguments)


def set_input_sizes(sizes: list[float]) -> dict[str, str]:
    return {"input_sizes = [": f"input_sizes = {sizes}  # "}


def set_actor_weight(expression: str) -> dict[str, str]:
    return {"policy_loss = -td_error": f"policy_loss = -({expression})"}


TERMINAL_STOP_GRADIENT = {"if get_recipe().constant_target:": "if terminated:"}
TERMINAL_LOSS = {"square(td_error)": "square(td_error) + 2 * terminated * value_next"}
NO_ACTOR_CLIPPING = {"policy_grads, 10.0": "policy_grads, 1e9"}
COMPILE = "model.compile(optimizer)\n"
NEGATED_CRITIC = {COMPILE: f"model.weights[-2].assign(-model.weights[-2]); {COMPILE}"}
LOW_INITIAL_VALUE = {'else "zeros"': "else keras.initializers.Constant(-100)"}
SGD = {"adam = partial(": "adam = lambda rate, epsilon: keras.optimizers.SGD(rate)  # "}
KERAS_EPSILON = {"adam_epsilon: float = 1.0": "adam_epsilon: float = 1e-7"}
LOW_Q_RATE = {"learning_rate: float = 0.005": "learning_rate: float = 0.0005"}
SLOW_BIAS = Recipe(bias_scale=1, optimistic_critic=False)
PENALTY = shape_reward(step=0, terminal=-100)
TOPICS: dict[str, tuple[Callable, dict[str, Experiment]]] = {
    "value-plot": (
        measure_value_plot,
        {
            "3 episodes": Experiment(3),
            "12 episodes": Experiment(12),
            "30 episodes": Experiment(30),
            "policy_rate = 0": Experiment(30, Recipe(policy_rate=0)),
        },
    ),
    "window": (
        measure_first_episode,
        {
            "The first episode": Experiment(1),
            "No initial value": Experiment(1, Recipe(optimistic_critic=False)),
            "value_rate = 0": Experiment(1, Recipe(value_rate=0)),
        },
    ),
    "1": (
        measure_value_plot,
        {
            "A slow bias with no initial value": Experiment(30, SLOW_BIAS),
            "With the bias scale": Experiment(30, Recipe(optimistic_critic=False)),
            "With the initial value": Experiment(30, Recipe(bias_scale=1)),
            "With true values below 0": Experiment(30, SLOW_BIAS, PENALTY),
            "That, starting from -100": Experiment(
                30, SLOW_BIAS, PENALTY, edits=LOW_INITIAL_VALUE
            ),
        },
    ),
    "2": (
        measure_value_plot,
        {
            "A clipped critic": Experiment(30, Recipe(clip_critic=True, policy_rate=0)),
        },
    ),
    "3": (
        measure_learning,
        {
            "value_rate = 0": Experiment(100, Recipe(value_rate=0)),
            "Negated": Experiment(100, Recipe(value_rate=0), edits=NEGATED_CRITIC),
        },
    ),
    "4": (
        measure_value_plot,
        {
            "A nonzero terminal value": Experiment(30, Recipe(zero_after_fall=False)),
            "That, with the residual gradient": Experiment(
                30, Recipe(zero_after_fall=False, constant_target=False)
            ),
            "A terminal value fixed at 100": Experiment(
                30, wrapper=shape_reward(terminal=100)
            ),
        },
    ),
    "5": (
        measure_learning,
        {
            "The default": Experiment(100),
            "No baseline": Experiment(100, edits=set_actor_weight("td_target")),
            "No baseline and no clipping": Experiment(
                100, edits=set_actor_weight("td_target") | NO_ACTOR_CLIPPING
            ),
            "A baseline, and noise of SD 100": Experiment(
                100, edits=set_actor_weight("td_error + 100 * tf.random.normal(())")
            ),
        },
    ),
    "6": (
        measure_gains,
        {
            "The default": Experiment(50),
            "A position penalty": Experiment(50, wrapper=PositionPenalty),
        },
    ),
    "lecture": (
        measure_terminal_values,
        {
            "As printed": Experiment(300, PRINTED),
            "A stop-gradient at the terminal step": Experiment(
                300, PRINTED, edits=TERMINAL_STOP_GRADIENT
            ),
            "That, with a loss that lowers terminal values": Experiment(
                300, PRINTED, edits=TERMINAL_STOP_GRADIENT | TERMINAL_LOSS
            ),
            "An initial value of 100": Experiment(
                300, replace(PRINTED, optimistic_critic=True)
            ),
        },
    ),
    "horizon": (
        measure_terminal_values,
        {
            "As printed": Experiment(600, PRINTED),
            "gamma = 0.999": Experiment(600, PRINTED, gamma=0.999),
            "gamma = 1": Experiment(600, PRINTED, gamma=1),
        },
    ),
    "tunings": (
        measure_learning,
        {
            "The tunings alone": Experiment(
                100,
                Recipe(zero_after_fall=False, constant_target=False, clip_critic=True),
            ),
            "A slow critic": Experiment(100, Recipe(value_rate=0.003)),
            "Keras's epsilon": Experiment(100, Recipe(adam_epsilon=1e-7)),
            "Only the angle scaled": Experiment(
                100, edits=set_input_sizes([1, 1, 0.01, 1])
            ),
            "All but the angle scaled": Experiment(
                100, edits=set_input_sizes([0.25, 0.5, 1, 0.08])
            ),
            "A random initial policy": Experiment(100, Recipe(fair_actor=False)),
        },
    ),
    "cost": (
        measure_learning,
        {
            "-0.1 * cost": Experiment(100, wrapper=shape_reward(step=0, cost=0.1)),
            "That, and -100 at termination": Experiment(
                100, wrapper=shape_reward(step=0, cost=0.1, terminal=-100)
            ),
            "1 - 0.1 * cost": Experiment(100, wrapper=shape_reward(cost=0.1)),
            "1, and -100 at termination": Experiment(
                100, wrapper=shape_reward(terminal=-100)
            ),
        },
    ),
    "sgd": (
        measure_learning,
        {
            "SGD": Experiment(100, Recipe(value_rate=0.0002), edits=SGD),
            "That, with bias_scale = 1": Experiment(
                100, Recipe(value_rate=0.0002, bias_scale=1), edits=SGD
            ),
        },
    ),
    "q": (
        measure_q_learning,
        {
            "The default": Experiment(300, script="q_learning.py"),
            "Keras's epsilon": Experiment(
                300, edits=KERAS_EPSILON, script="q_learning.py"
            ),
            "That, with a tenth of the learning rate": Experiment(
                300, edits=KERAS_EPSILON | LOW_Q_RATE, script="q_learning.py"
            ),
        },
    ),
}


def run_job(job: tuple[str, str, int]) -> Metrics:
    topic, name, seed = job
    measure, variants = TOPICS[topic]
    return measure(variants[name], seed)


def print_answers(topics: list[str]) -> None:
    names = [(topic, name) for topic in topics for name in TOPICS[topic][1]]
    jobs = [(topic, name, seed) for topic, name in names for seed in SEEDS]
    outputs = experiment.map_in_parallel(run_job, jobs)
    for topic, name in names:
        results = list(islice(outputs, len(SEEDS)))
        print(f"{topic}: {name}")
        for key in results[0]:
            row = [float(metrics.get(key, np.nan)) for metrics in results]
            numbers = " ".join(f"{value:9.4g}" for value in row)
            print(f"  {key:20}{numbers}  median {np.median(row):.4g}", flush=True)


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(TOPICS):
        sys.exit(f"{__doc__}\nThe topics are: {' '.join(TOPICS)}")
    print_answers(sys.argv[1:] or list(TOPICS))
