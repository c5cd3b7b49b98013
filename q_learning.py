# ---
# jupyter:
#   kernelspec: {name: python3, display_name: Python 3, language: python}
# ---

# %% [markdown]
# # Deep Q-learning: the same cart, by a value-based method
# A companion to `main.py`, after Al-Zu'bi and Al-Qerem, *Deep Reinforcement Learning
# Applied to Cart Pole Game* (2020), which calls an episode a *game*. There is no actor
# here. One network learns the **action value** $Q(s, a)$: the expected return if we
# take action $a$ now and the best actions after it. The **greedy** policy takes the
# action with the larger $Q$. By default, this file uses our own hyperparameters, which
# learn sooner. Setting `as_printed` gives the paper's.
#
# ## Load packages and set script parameters

# %%
"""Balance a pole on a cart by deep Q-learning, and compare with the paper's Table 1."""

import csv
import runpy
import sys
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path

import main  # First, since it configures TensorFlow

# isort: split
import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf
from gymnasium.envs.classic_control import CartPoleEnv
from matplotlib.figure import Figure

import animation

MAIN = __name__ == "__main__"

# %%
retrain = True  # False reloads the files below instead
save = True  # False writes no networks, rewards, table or plot
visualize = False  # True shows training in a window
record = None  # A path such as "training.gif" records the same view
output_directory = "."  # For the files below
file_network = "q_network.keras"
file_rewards = "q_rewards.npy"
file_table = "q_learning_table.csv"
file_plot = "figures/q_learning.png"
file_normalization = "q_normalization.npz"  # Only if env has a normalizing wrapper
folder_checkpoints = "q_checkpoints"
n_episodes = 600
test_every = 50  # Training episodes between evaluations
test_steps = 3000  # An evaluation episode that lasts this long counts as completed.
# The paper does not give the next four hyperparameters, so they are our choices.
n_hidden = 64  # ReLU units in each of two layers
batch_size = 32  # Transitions in each update
memory_size = 120_000  # Transitions: all 600 episodes fit, so early terminations stay
gamma = 0.99
seed = 0
as_printed = False  # True uses the paper's hyperparameters, wherever it gives them
eager = False  # True is slow, but runs updater as plain Python, for debugging


def run_script() -> None:
    """Run this file. `pip install` turns this function into a command."""
    runpy.run_path(__file__, run_name="__main__")


if MAIN:
    main.apply_flags(globals())

# %% [markdown]
# ## The environment and the Q-network
# Three layers map a state to one $Q$ for each action. In one place the paper says that
# its input is pixels, and that an episode terminates at 15°. We use Gymnasium's four
# state variables, and Gymnasium's 12°.

# %%
env = gym.make("CartPole-v1", max_episode_steps=200)  # The time limit in training


# %%
@dataclass(slots=True)
class Recipe:
    """Our hyperparameters. Without rate_decay, a good network often degrades again."""

    scale_inputs: bool = True
    optimistic_start: bool = True
    learning_rate: float = 0.005
    # With so large an epsilon, a small gradient makes only a small change. With Keras's
    # default, most seeds still drop the pole after 300 episodes, even at a lower rate.
    adam_epsilon: float = 1.0
    rate_decay: float = 0.1  # Multiplies the learning rate every 20,000 steps
    exploration_decay: float = 0.97  # Multiplies the exploration rate every episode


DEFAULT = Recipe()
# With as_printed on, these replace the values above, and any edit that you made there.
PRINTED = Recipe(
    scale_inputs=False,
    optimistic_start=False,
    learning_rate=0.0001,
    adam_epsilon=1e-7,
    rate_decay=1,
    exploration_decay=0.988,
)


def get_recipe() -> Recipe:
    """Return the hyperparameters that are in use."""
    return PRINTED if as_printed else DEFAULT


# Each input is divided by its size. With [0.5, 0.5, 0.05, 0.2], most seeds fail.
input_sizes = [5, 3, 0.1, 1]  # m, m/s, rad, rad/s


def q_network_com(optimizer: keras.Optimizer) -> keras.Model:
    """Define and compile the network: a state in, each action's Q out."""
    model = keras.Sequential()
    model.add(keras.Input(env.observation_space.shape))
    if get_recipe().scale_inputs:
        model.add(keras.layers.Rescaling([1 / size for size in input_sizes]))
    model.add(keras.layers.Dense(n_hidden, activation="relu"))
    model.add(keras.layers.Dense(n_hidden, activation="relu"))
    initial_value = 0.0
    if get_recipe().optimistic_start:
        transitions = main.take_random_steps(env, main.seed_env(env, seed), 5)
        initial_value = main.estimate_initial_value(transitions, gamma)
    bias = keras.initializers.Constant(initial_value)
    n_actions = int(env.action_space.n)  # type: ignore[attr-defined]
    model.add(keras.layers.Dense(n_actions, bias_initializer=bias))
    model.compile(optimizer)
    return model


def create_network() -> keras.Model:
    """Return an untrained network. The same seed gives the same weights."""
    keras.utils.set_random_seed(int(seed))
    recipe = get_recipe()
    schedule = keras.optimizers.schedules.ExponentialDecay(
        float(recipe.learning_rate), 20_000, recipe.rate_decay
    )
    return q_network_com(keras.optimizers.Adam(schedule, epsilon=recipe.adam_epsilon))


if MAIN:
    if not isinstance(env.unwrapped, CartPoleEnv):
        sys.exit(f"Error: env must be a cart-pole, got {env.unwrapped}. Use main.py.")
    main.check_action_space(env)
    q_network = create_network()
    used_network = None  # See "Retrain or reload".
    print("Weights:", q_network.count_params())
    render_error = animation.get_render_error(env)
    if render_error:
        print(f"The evaluations will be slow, since {render_error}.")

# %% [markdown]
# ## The paper's evaluation
# At the start and after every 50 episodes, the paper keeps a checkpoint of the network
# and evaluates it on 100 greedy episodes of up to 3,000 steps. An episode's score is
# its length.


# %%
@dataclass
class EvaluationResult:
    """A row of the paper's table, under its column names."""

    games: int  # Training episodes before the evaluation
    mean: float
    sd: float
    completed: int


def measure_episode_lengths(policy: Callable, seed: int) -> np.ndarray:
    """Return the lengths of 100 episodes. policy maps a batch of states to actions."""
    seeds = np.random.SeedSequence(int(seed)).generate_state(100).tolist()

    def run_episodes(envs: list[gym.Env], seeds: list[int]) -> list[list[float]]:
        states = [envs[i].reset(seed=seeds[i])[0] for i in range(len(envs))]
        return animation.run_rollouts(policy, envs, np.array(states), test_steps)

    if animation.get_render_error(env):
        rollouts = []
        for episode_seed in seeds:
            with animation.preserve_env_state(env, episode_seed):
                rollouts += run_episodes([env], [episode_seed])
    else:  # Copies can run as one batch, which is far faster.
        with animation.preserve_env_state(env, seeds[0]):
            rollouts = run_episodes([animation.copy_env(env, n) for n in seeds], seeds)
    return np.array([len(rewards) for rewards in rollouts])


def evaluate_policy(policy: Callable, episode: int, seed: int) -> EvaluationResult:
    """Evaluate a policy that has been trained for `episode` episodes."""
    lengths = measure_episode_lengths(policy, seed)
    completed = int(np.sum(lengths == test_steps))
    return EvaluationResult(episode, lengths.mean(), lengths.std(), completed)


def greedy(q_network: keras.Model) -> Callable:
    """Return the batched policy that takes the action with the larger Q."""
    predict = main.compiled(q_network)
    return lambda states: predict(states).argmax(axis=1)


def copy_network(q_network: keras.Model) -> keras.Model:
    """Return a copy of the network's layers and weights, without its optimizer."""
    layers_only = keras.Model(q_network.inputs[0], q_network.outputs[0])
    network_copy = keras.models.clone_model(layers_only)
    network_copy.set_weights(layers_only.get_weights())
    return network_copy


class Evaluator(main.Callback):
    """Keeps a checkpoint and its evaluation after every test_every episodes."""

    def __init__(self, q_network: keras.Model, policy: Callable) -> None:
        self.q_network = q_network
        self.policy = policy
        self.checkpoints: dict[int, keras.Model] = {}
        self.table: list[EvaluationResult] = []

    def add_checkpoint(self, episode: int) -> None:
        self.checkpoints[episode] = copy_network(self.q_network)
        self.table.append(evaluate_policy(self.policy, episode, seed))

    def on_episode_end(self, rewards: list[float], terminated: bool) -> None:
        if len(rewards) % test_every == 0:
            self.add_checkpoint(len(rewards))


def find_best_episode(table: list[EvaluationResult]) -> int:
    """Return the episode of the best checkpoint. In a tie, take the latest."""
    _, episode = max((result.mean, result.games) for result in table)
    return episode


# %% [markdown]
# ## Train the Q-network
# Consecutive transitions are strongly correlated, so each update uses a random batch
# from a **replay memory** of earlier ones. Q-learning can do so because it is
# **off-policy**: unlike the update in `main.py`, it does not assume that the current
# policy chose the action. Each transition gives a TD target $y$ for its $Q$:
# $$y = \begin{cases} r & \text{if } s' \text{ is terminal} \\ r + \gamma \max_{a'}
# Q(s', a') & \text{otherwise,} \end{cases} \qquad L = \text{mean}\,(y - Q(s, a))^2.$$
# Many programs take $Q(s', a')$ from a **target network**, which is an older copy of
# the network. The paper has none, and neither does this file.


# %%
class ReplayMemory:
    """A ring buffer of the latest transitions."""

    def __init__(self, capacity: int, n_inputs: int) -> None:
        self.states = np.zeros((capacity, n_inputs), np.float32)
        self.actions = np.zeros(capacity, np.int32)
        self.states_next = np.zeros((capacity, n_inputs), np.float32)
        self.rewards = np.zeros(capacity, np.float32)
        self.terminated = np.zeros(capacity, bool)
        self.capacity = capacity
        self.added_count = 0

    def add(
        self,
        state: np.ndarray,
        action: int,
        state_next: np.ndarray,
        reward: float,
        terminated: bool,
    ) -> None:
        """Store one transition."""
        index = self.added_count % self.capacity
        self.states[index] = state
        self.actions[index] = action
        self.states_next[index] = state_next
        self.rewards[index] = reward
        self.terminated[index] = terminated
        self.added_count += 1

    def sample(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Return `count` random transitions, as five arrays."""
        indices = rng.integers(min(self.added_count, self.capacity), size=count)
        return (
            self.states[indices],
            self.actions[indices],
            self.states_next[indices],
            self.rewards[indices],
            self.terminated[indices],
        )


def updater(
    q_network: keras.Model,
    states: np.ndarray,
    actions: np.ndarray,
    states_next: np.ndarray,
    rewards: np.ndarray,
    terminated: np.ndarray,
    gamma: float,
) -> tf.Tensor:
    """Update the network in place from a batch. Return the mean squared TD error.

    Unless eager is on, plain Python in here does not run on every step: see "Compiling"
    in main.py.
    """
    max_q_next = tf.reduce_max(q_network(states_next), axis=1)
    # The targets are computed outside the tape, so no gradient flows through them.
    td_targets = rewards + gamma * tf.where(terminated, 0.0, max_q_next)
    with tf.GradientTape() as tape:
        q_values = tf.gather(q_network(states), actions, batch_dims=1)
        loss = tf.reduce_mean(tf.square(td_targets - q_values))
    gradients = tape.gradient(loss, q_network.trainable_variables)
    q_network.optimizer.apply(gradients, q_network.trainable_variables)
    return loss


def get_exploration_rate(episode_count: int) -> float:
    """Return ε, the probability of a random action, after episode_count episodes."""
    return max(0.95 * get_recipe().exploration_decay ** episode_count, 0.001)


def train_q_network(
    q_network: keras.Model,
    updater: Callable,
    callbacks: Sequence[main.Callback | animation.Dashboard] = (),
    compile_updater: bool = True,
) -> list[float]:
    """Train the network in place, ε-greedily. Return each episode's reward sum."""
    main.unchecked_traces.clear()
    predict = main.compiled(main.predict_single)
    if compile_updater and not eager:
        updater = main.compiled(updater)
    memory = ReplayMemory(memory_size, q_network.input_shape[1])
    n_actions = q_network.output_shape[1]
    main.seed_env(env, seed)
    rng = env.np_random

    rewards = []
    for episode in range(1, n_episodes + 1):
        epsilon = get_exploration_rate(episode - 1)
        state, _ = env.reset()
        episode_rewards = []
        for step in range(1, main.get_step_limit(env) + 1):
            greedy_action = int(predict(q_network, state).argmax())
            action = greedy_action
            if rng.random() < epsilon:  # The paper's pseudocode swaps the two cases.
                action = int(rng.integers(n_actions))
            probability = epsilon / n_actions + (1 - epsilon) * (
                action == greedy_action
            )
            for callback in callbacks:
                callback.on_action(state, action, probability)
            state_next, reward, terminated, truncated, _ = env.step(action)
            reward = float(reward)
            episode_rewards.append(reward)
            memory.add(state, action, state_next, reward, terminated)
            batch = memory.sample(batch_size, rng)
            loss = main.to_numpy(updater(q_network, *batch, float(gamma)))
            main.check_finite(loss, episode, step, reward)
            for callback in callbacks:
                callback.on_update(loss)
            if terminated or truncated:
                break
            state = state_next
        total = sum(episode_rewards)
        rewards.append(total)
        print(f"Episode {episode}/{n_episodes}. Reward sum: {total:<7.1f} {step} steps")
        stops = [callback.on_episode_end(rewards, terminated) for callback in callbacks]
        if any(stops):
            break
    main.check_traces()
    return rewards


# %% Files
COLUMNS = ["games", "mean", "sd", "completed"]


def get_checkpoint_path(episode: int) -> Path:
    return Path(output_directory, folder_checkpoints, f"games_{episode:03}.keras")


def find_checkpoint_paths() -> list[Path]:
    """Return the paths of an earlier run's checkpoints."""
    paths = Path(output_directory, folder_checkpoints).glob("games_*.keras")
    return [path for path in paths if path.stem.removeprefix("games_").isdecimal()]


def save_run(
    rewards: list[float],
    table: list[EvaluationResult],
    checkpoints: dict[int, keras.Model],
) -> None:
    """Replace the whole of any earlier run, or none of it."""
    main.check_traces()

    def write_table(path: Path) -> None:
        rows = [astuple(result) for result in table]
        np.savetxt(path, rows, "%d,%.2f,%.2f,%d", header=",".join(COLUMNS), comments="")

    best_network = checkpoints[find_best_episode(table)]
    statistics_path = Path(output_directory, file_normalization)
    # The table goes first, so that if a spreadsheet has it locked, nothing is replaced.
    writers: dict[Path, Callable] = {
        Path(output_directory, file_table): write_table,
        Path(output_directory, file_rewards): partial(np.save, arr=rewards),
        Path(output_directory, file_network): best_network.save,
    }
    writers |= main.make_statistics_writer(env, statistics_path)
    for episode, network in checkpoints.items():
        writers[get_checkpoint_path(episode)] = network.save
    plot_path = Path(output_directory, file_plot)
    main.save_files(writers, [plot_path, statistics_path, *find_checkpoint_paths()])


def load_table() -> list[EvaluationResult]:
    """Return the saved evaluations."""
    path = Path(output_directory, file_table)
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.reader(file) if "".join(row).strip()]
    names = [name.strip().lower() for name in rows[0]] if rows else []
    if len(rows) < 2 or not set(COLUMNS) <= set(names):
        header = ",".join(COLUMNS)
        raise ValueError(f"{path} needs commas, the header {header}, and results.")
    table = []
    for row in rows[1:]:
        games, mean, sd, completed = [float(row[names.index(x)]) for x in COLUMNS]
        table.append(EvaluationResult(int(games), mean, sd, int(completed)))
    return table


# %% Retrain or reload
def create_dashboard(q_network: keras.Model, n_episodes: int) -> animation.Dashboard:
    """Return the callback that shows training in a window, or records it."""
    predict = main.compiled(q_network)

    def predict_greedy_probabilities(states: np.ndarray) -> np.ndarray:
        return np.eye(2)[predict(states).argmax(axis=1)]

    def predict_max_q(states: np.ndarray) -> np.ndarray:
        return predict(states).max(axis=1, keepdims=True)

    return animation.Dashboard(
        env,
        predict_greedy_probabilities,
        predict_max_q,
        n_episodes,
        lambda: gamma,
        window=visualize,
        recording=bool(record),
        actor_critic=False,
        labels=("Greedy action", "Maximum Q-value", "Max Q"),
    )


if MAIN:
    plot_path = Path(output_directory, file_plot)
    if save:
        main.check_writable([plot_path])
    if save and retrain:
        file_names = [file_table, file_rewards, file_network, file_normalization]
        main.check_writable(Path(output_directory, name) for name in file_names)
        main.check_writable([get_checkpoint_path(0), *find_checkpoint_paths()])
    if record:
        main.check_writable([Path(record)])

    if not retrain:
        try:
            q_network = keras.models.load_model(Path(output_directory, file_network))
            rewards = main.load_rewards(Path(output_directory, file_rewards))
            table = load_table()
            main.load_statistics(env, Path(output_directory, file_normalization))
        except Exception as error:
            names = f"{file_network}, {file_rewards} and {file_table}"
            sys.exit(f"Error: cannot reload {names} from '{output_directory}'. {error}")
    elif q_network is used_network:  # A notebook is running this cell again.
        print(main.RESTART_MESSAGE)
        q_network = create_network()
    used_network = q_network

    policy = greedy(q_network)
    history = main.History()
    callbacks: list = [history]  # Add your own here.
    dashboard = None
    if visualize or record:
        dashboard = create_dashboard(q_network, n_episodes if retrain else len(rewards))
        policy = dashboard.wrap_with_polling(policy)
        callbacks.append(dashboard)

    keep_run = True
    if retrain:
        evaluator = Evaluator(q_network, policy)
        evaluator.add_checkpoint(0)
        table = evaluator.table
        checkpoints = evaluator.checkpoints
        try:
            rewards = train_q_network(q_network, updater, [*callbacks, evaluator])
        except KeyboardInterrupt:  # Ctrl-C
            rewards = history.rewards
            keep_run = main.confirm_save(rewards, would_write=save or bool(record))
        with animation.defer_interrupt():  # Another Ctrl-C must not lose the run.
            if len(rewards) > table[-1].games:  # Training ended between evaluations.
                evaluator.add_checkpoint(len(rewards))
            q_network.set_weights(checkpoints[find_best_episode(table)].get_weights())
            if save and keep_run:
                save_run(rewards, table, checkpoints)
    if dashboard:
        dashboard.start_demo(rewards)

# %% [markdown]
# ## The results, beside the paper's
# The best checkpoint was selected by its score, so that score is biased upward. We
# therefore evaluate it again on 100 other episodes. The paper's "random agent" lasts
# about 8 steps, much as an untrained greedy network does. Uniformly random actions last
# about 22.

# %%
PAPER = [  # Its Table 1, which has no rows for 350 and 550 games
    EvaluationResult(0, 8.36, 0.728, 0),
    EvaluationResult(50, 8.45, 0.739, 0),
    EvaluationResult(100, 35.05, 13.067, 0),
    EvaluationResult(150, 54.12, 14.7, 0),
    EvaluationResult(200, 24.11, 3.72, 0),
    EvaluationResult(250, 152.62, 7.56, 0),
    EvaluationResult(300, 234.57, 15.5, 0),
    EvaluationResult(400, 217.02, 13.92, 0),
    EvaluationResult(450, 230.39, 31.5, 1),
    EvaluationResult(500, 1246.71, 772, 5),
    EvaluationResult(600, 3000, 0, 100),
]


def format_result(result: EvaluationResult) -> str:
    """Return one evaluation as three columns of the printed table."""
    return f"{result.mean:9.2f} {result.sd:7.2f} {result.completed:9}"


def print_table(table: list[EvaluationResult]) -> None:
    """Print these evaluations beside the paper's."""
    paper_rows = {result.games: format_result(result) for result in PAPER}
    heading = "     Mean      SD Completed"
    print(f"{'':14} {'This run':^27}   {'The paper (Table 1)':^27}")
    print(f"Training games {heading}   {heading}")
    for result in table:
        paper_row = paper_rows.get(result.games, "")
        print(f"{result.games:14} {format_result(result)}   {paper_row}")


@animation.apply_style()
def plot_table(table: list[EvaluationResult]) -> Figure:
    """Plot these evaluations beside the paper's."""
    episodes = [result.games for result in table]
    mean = np.array([result.mean for result in table])
    sd = np.array([result.sd for result in table])
    low = np.maximum(mean - sd, 0)
    high = np.minimum(mean + sd, test_steps)
    paper_x = [result.games for result in PAPER]
    paper_mean = [result.mean for result in PAPER]
    ax = animation.create_axes()
    ax.plot(episodes, mean, "o-", color=animation.BLUE, lw=3, label="This run")
    ax.fill_between(episodes, low, high, fc=animation.SKY, alpha=0.4, label="± 1 SD")
    label = "The paper's Table 1"
    ax.plot(paper_x, paper_mean, "s--", color=animation.ORANGE, lw=2, label=label)
    ax.set(xlabel="Training episodes", ylabel="Mean episode length (steps)")
    animation.add_title_and_legend(ax, "Deep Q-learning: 100 greedy episodes")
    return animation.get_figure(ax)


if MAIN:
    rng = np.random.default_rng(seed)

    def sample_random_actions(states: np.ndarray) -> np.ndarray:
        return rng.integers(q_network.output_shape[1], size=len(states))

    best_result = evaluate_policy(policy, find_best_episode(table), seed + 1)
    random_result = evaluate_policy(sample_random_actions, 0, seed + 1)
    print(f"The best network is the one after {best_result.games} games.")
    print_table(table)
    print("  Best network", format_result(best_result))
    print("Random pushing", format_result(random_result))
    figure = plot_table(table)
    if save and keep_run:
        main.save_files({plot_path: figure.savefig})
    if record and dashboard and dashboard.recorder and keep_run:
        main.save_files({Path(record): dashboard.save_recording})
    show_figures = dashboard.show_figures if dashboard else animation.show_figures
    show_figures([figure])
