# ---
# jupyter:
#   kernelspec: {name: python3, display_name: Python 3, language: python}
# ---

# %% [markdown]
# # Actor-critic reinforcement learning: balancing a pole on a cart
# **Read first:** the two networks, `updater`, and `train_policy_value_networks`.
# **Skip at first:** "Flags", "Checks", "Compiling" and "Files".
#
# Read this beside Rico A. R. Picone's lecture *Actor-Critic Deep Reinforcement
# Learning: Inverted Pendulum on a Cart*, whose sections and function names it keeps.
# Each change from the lecture is marked "Correction" or "Tuning". Setting `as_printed`
# undoes them all, and gives the lecture's own networks, optimizers and update.
#
# ## Problem statement
# A pole is hinged on a cart. Fifty times a second we push the cart left (action 0) or
# right (action 1), and each step until the pole falls gives a reward of 1. The
# **actor**, or policy, $\pi_\theta(s, a)$ is the probability of action $a$ in state
# $s$. The **critic** $V_\phi(s)$ estimates the **return**, the discounted sum of future
# rewards $r_0 + \gamma r_1 + \gamma^2 r_2 + \dots$, that we can expect from $s$.
#
# ## Load packages and set script parameters

# %%
"""Train an actor and a critic to balance a pole on a cart, by TD(0)."""

import argparse
import inspect
import os
import re
import runpy
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

os.environ["KERAS_BACKEND"] = "tensorflow"  # Overrides ~/.keras/keras.json
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"  # These two silence TensorFlow's startup logs.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

import animation

keras.config.set_floatx("float32")
with suppress(RuntimeError):  # This fails in a notebook that has used the GPU.
    tf.config.set_visible_devices([], "GPU")  # Small networks are faster on the CPU.
MAIN = __name__ == "__main__"  # False on `import main`, which then trains nothing

# %%
retrain = True  # False reloads the files below instead
save = True  # False writes no networks, rewards or plots
visualize = False  # True shows training in a window
record = None  # A path such as "training.gif" records the same view
output_directory = "."  # For the files below, and the plots
file_rewards = "rewards.npy"
file_policy = "policy_network.keras"
file_value = "value_network.keras"
file_normalization = "normalization.npz"  # Only if env has a normalizing wrapper
n_episodes = 300
n_hidden = 32  # ReLU units in each network
gamma = 0.99  # Discount factor: the horizon is about 1 / (1 - gamma) steps
seed = 0
as_printed = False  # True uses the lecture's networks, optimizers and update
eager = False  # True is slow, but runs updater as plain Python, for debugging


# %% Flags
def apply_flags(settings: dict) -> None:
    """Let `python main.py --seed 3` overwrite a setting, and validate the settings."""
    parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)
    switch = argparse.BooleanOptionalAction  # Gives both --save and --no-save
    parser.add_argument("--retrain", action=switch, help="train, or reload a run")
    parser.add_argument("--save", action=switch, help="write the results")
    parser.add_argument("--visualize", action=switch, help="show training in a window")
    parser.add_argument("--record", metavar="FILE.gif", help="record the same view")
    parser.add_argument(
        "--output-dir", dest="output_directory", metavar="DIR", help="holds the run"
    )
    parser.add_argument("--episodes", dest="n_episodes", type=int, help="to train for")
    parser.add_argument("--gamma", type=float, help="the discount factor")
    parser.add_argument("--seed", type=int, help="the same seed gives the same run")
    parser.add_argument("--as-printed", action=switch, help="leave out our changes")
    parser.add_argument("--eager", action=switch, help="slow, but easy to debug")
    is_script = Path(sys.argv[0]).name == Path(settings.get("__file__", "?")).name
    flags = vars(parser.parse_args()) if is_script else {}  # A notebook has none.
    settings.update(flags)
    for name in ["n_episodes", "gamma", "as_printed", "eager"]:
        if name in flags and not settings["retrain"]:
            parser.error("--episodes, --gamma, --as-printed and --eager need --retrain")
    if settings["n_episodes"] < 1:
        parser.error(f"--episodes must be at least 1, got {settings['n_episodes']}")
    if not 0 <= settings["gamma"] < 1:
        parser.error(f"--gamma must be in [0, 1), got {settings['gamma']}")
    if not 0 <= settings["seed"] < 2**32:
        parser.error(f"--seed must be in [0, 2**32), got {settings['seed']}")
    if settings["record"] and Path(settings["record"]).suffix != ".gif":
        parser.error(f"--record must end in .gif, got '{settings['record']}'")
    if settings["visualize"] and not animation.can_visualize():
        cause = animation.describe_backend_error()
        parser.error(f"--visualize needs a window. {cause} Or use --record.")


def run_script() -> None:
    """Run this file. `pip install` turns this function into a command."""
    runpy.run_path(__file__, run_name="__main__")


if MAIN:
    apply_flags(globals())
    keras.utils.set_random_seed(int(seed))  # Seeds Python, NumPy and TensorFlow

# %% [markdown]
# ## Set up the cart-pole environment
# The state is $s = (x, \dot x, \alpha, \dot\alpha)$: the cart's position (m), the
# pole's angle (rad, positive to the right) and their velocities. An episode is
# **terminated** when the pole passes 12° or the cart 2.4 m, or **truncated** by the
# time limit of 500 steps.

# %%
# You can edit or wrap env here. If you change its observations, change input_sizes too.
env = gym.make("CartPole-v1")


def seed_env(env: gym.Env, seed: int | None) -> np.ndarray:
    """Seed env and its action space, and return an initial state."""
    if seed is None:
        seed = np.random.randint(2**31)  # new_networks seeds this generator.
    state, _ = env.reset(seed=int(seed))
    env.action_space.seed(int(seed))
    return state


def take_random_steps(env: gym.Env, state: np.ndarray, count: int) -> Iterator[tuple]:
    """Yield up to `count` random transitions of env, which is now in `state`."""
    for _ in range(count):
        action = env.action_space.sample()
        state_next, reward, terminated, truncated, _ = env.step(action)
        yield state, action, state_next, float(reward), bool(terminated)
        if terminated or truncated:
            break
        state = state_next


if MAIN:
    print("Action space:", env.action_space)
    print("Observation space:", env.observation_space)
    transitions = list(take_random_steps(env, seed_env(env, seed), 20))
    with np.printoptions(precision=3, floatmode="fixed", sign=" ", suppress=True):
        for step, (_, _, state_next, reward, _) in enumerate(transitions):
            print(f"Step {step:2} State {state_next} Reward {reward}")

# %% [markdown]
# ## Define the policy and value networks and their optimizers
# Each has one hidden layer. The actor outputs a probability for each action, and the
# critic one number. With a reward of 1 per step, an episode that never terminates has
# the return $1 + \gamma + \gamma^2 + \dots = 1/(1 - \gamma)$.


# %%
@dataclass(slots=True)  # With slots, a misspelt field is an error.
class Recipe:
    """The hyperparameters that differ from the lecture's, explained where used."""

    zero_after_fall: bool = True  # Three corrections make the critic accurate.
    constant_target: bool = True
    clip_critic: bool = False
    policy_rate: float = 0.003  # The rest are tunings, for fast and stable learning.
    value_rate: float = 0.025
    adam_epsilon: float = 0.2
    scale_inputs: bool = True
    fair_actor: bool = True
    optimistic_critic: bool = True
    bias_scale: float = 100
    critic_epsilon_factor: float = 30
    amsgrad: bool = True


DEFAULT = Recipe()
# With as_printed on, these replace the values above, and any edit that you made there.
PRINTED = Recipe(
    zero_after_fall=False,
    constant_target=False,
    clip_critic=True,
    policy_rate=0.001,
    value_rate=0.001,
    adam_epsilon=1e-7,
    scale_inputs=False,
    fair_actor=False,
    optimistic_critic=False,
    bias_scale=1,
    critic_epsilon_factor=1,
    amsgrad=False,
)


def get_recipe() -> Recipe:
    """Return the hyperparameters that are in use."""
    return PRINTED if as_printed else DEFAULT


# %%
# Tuning: divide each input by its size below. The angle matters most, but has the
# smallest values, so it would otherwise have the least effect on the networks. For
# another env, start from the standard deviations in a short run, and then try a
# smaller size for an input that should have more effect.
input_sizes = [0.25, 0.5, 0.01, 0.08]  # m, m/s, rad, rad/s
DEFERRED_BIAS = keras.initializers.Zeros()  # Marks the bias that initialize_value sets


def add_input_layers(model: keras.Sequential) -> None:
    """Add the input, and scale it unless NormalizeObservation has already done so."""
    model.add(keras.Input(env.observation_space.shape))
    if get_recipe().scale_inputs and not env.has_wrapper_attr("obs_rms"):
        model.add(keras.layers.Rescaling([1 / size for size in input_sizes]))


def policy_network_com(optimizer: keras.Optimizer) -> keras.Model:
    """Define and compile the actor: a state in, each action's probability out."""
    model = keras.Sequential()
    add_input_layers(model)
    model.add(keras.layers.Dense(n_hidden, activation="relu"))
    # Tuning: a zero kernel makes the initial policy uniform. A random one would favour
    # some action in each state, and the actor would first have to unlearn that.
    kernel = "zeros" if get_recipe().fair_actor else "glorot_uniform"
    n_actions = int(env.action_space.n)  # type: ignore[attr-defined]
    model.add(keras.layers.Dense(n_actions, "softmax", kernel_initializer=kernel))
    model.compile(optimizer)  # This only attaches the optimizer. updater has the loss.
    return model


def value_network_com(optimizer: keras.Optimizer) -> keras.Model:
    """Define and compile the critic: a state in, its value out."""
    model = keras.Sequential(name=f"gamma_{gamma}")  # See get_gamma, below.
    add_input_layers(model)
    model.add(keras.layers.Dense(n_hidden, activation="relu"))
    # Tuning: a new critic has about the same error in every state. Adam moves the
    # output bias too slowly to remove it, so the hidden units would, and distort V(s).
    # These two Rescaling layers cancel for the kernel, and multiply only the bias.
    bias_scale = get_recipe().bias_scale
    if bias_scale != 1:
        model.add(keras.layers.Rescaling(1 / bias_scale))
    bias = DEFERRED_BIAS if get_recipe().optimistic_critic else "zeros"
    model.add(keras.layers.Dense(1, "linear", bias_initializer=bias))
    if bias_scale != 1:
        model.add(keras.layers.Rescaling(bias_scale))
    model.compile(optimizer)
    return model


def get_gamma(critic: keras.Model) -> float:
    """Return a critic's discount factor. Its name holds it, so that it is saved too."""
    if critic.name.startswith("gamma_"):
        return float(critic.name.removeprefix("gamma_"))
    return gamma


def estimate_initial_value(transitions: Iterable[tuple], gamma: float) -> float:
    """Return the value of never terminating, at these transitions' median reward."""
    rewards = [reward for _, _, _, reward, _ in transitions]
    # With negative rewards that is the worst case, which would stop exploration.
    return max(float(np.median(rewards)), 0) / (1 - gamma)


def initialize_value(critic: keras.Model, transitions: Iterable, gamma: float) -> None:
    """Set a new critic's DEFERRED_BIAS, once. For any other, consume no transition."""
    # Tuning: start by expecting never to terminate. A termination then gives a large
    # negative TD error, and every other step a small one.
    for layer in critic.layers:
        if getattr(layer, "bias_initializer", None) is DEFERRED_BIAS:
            layer.bias_initializer = keras.initializers.Zeros()
            if gamma < 1 and layer.bias == 0:
                scale = getattr(critic.layers[-1], "scale", 1)
                layer.bias.assign([estimate_initial_value(transitions, gamma) / scale])


def new_networks(seed: int) -> tuple[keras.Model, keras.Model]:
    """Return an untrained actor and critic. The same seed gives the same weights."""
    keras.utils.set_random_seed(int(seed))
    recipe = get_recipe()
    # Tuning: the critic learns faster than the actor that relies on it. Adam divides a
    # gradient by its running RMS plus epsilon, so with a large epsilon a small gradient
    # makes only a small change. Keras adds epsilon before the bias correction, which
    # enlarges it 32 times at update 1, 3 times at update 100, and 1.3 times at 1,000.
    # AMSGrad uses the largest RMS so far, so that steps do not grow as errors shrink.
    adam = partial(keras.optimizers.Adam, amsgrad=recipe.amsgrad)
    value_epsilon = recipe.adam_epsilon * recipe.critic_epsilon_factor
    optimizer_policy = adam(float(recipe.policy_rate), epsilon=recipe.adam_epsilon)
    optimizer_value = adam(float(recipe.value_rate), epsilon=value_epsilon)
    return policy_network_com(optimizer_policy), value_network_com(optimizer_value)


if MAIN:
    policy_network, value_network = new_networks(seed)
    used_networks: list[keras.Model] = []  # See "Retrain or reload".
    print("Weights in the actor:", policy_network.count_params())
    print("Weights in the critic:", value_network.count_params())

# %% [markdown]
# ## Train the policy and value networks
# The aim is the policy with the largest expected return. After the first reward $r$,
# the rest of a return is $\gamma$ times the return from the next state $s'$. So the
# true value satisfies the **Bellman equation**, $V(s) = \mathrm{E}[r + \gamma V(s')]$,
# where $\mathrm{E}$ averages over the actor's actions. One step gives one sample of the
# right side, the *TD target*. It **bootstraps**: it uses the critic's own estimate for
# $s'$. The target minus $V(s)$ is the **TD(0) error** $\delta$, which gives each
# network a loss:
# $$\delta = \mathrm{sg}[r + \gamma V_\phi(s')] - V_\phi(s), \qquad
# L_\theta = -\delta \log \pi_\theta(s, a), \qquad L_\phi = \delta^2.$$
# The stop-gradient $\mathrm{sg}$ makes the target a constant, which is **semi-gradient
# TD**. The lecture has none, and so follows the *residual gradient*.
#
# $\delta$ estimates the **advantage**: how much better $a$ is than the actor's average
# action, whose value $V(s)$ is the **baseline**. Minimizing $L_\theta$ follows the
# **policy gradient**, the direction in which the expected return rises. Like the
# lecture, we omit the factor $\gamma^t$ that Sutton and Barto give step $t$. The method
# is **on-policy**: it learns only from the current actor's own actions.


# %%
def updater(
    policy_network: keras.Model,
    value_network: keras.Model,
    state: np.ndarray,
    action: int,
    state_next: np.ndarray,
    reward: float,
    gamma: float,
    terminated: bool,
) -> tf.Tensor:
    """Update both networks in place from one transition. Return the TD error.

    Unless eager is on, plain Python in here (print, append, np.random) does not run on
    every step: see "Compiling". To log a number, return it to a Callback.
    """
    # The tape records each operation in this block. Backpropagation through that record
    # gives the gradient of a loss with respect to every weight.
    with tf.GradientTape(persistent=True) as tape:
        value = value_network(state[None])[0, 0]  # [None] makes a batch of one.
        value_next = value_network(state_next[None])[0, 0]
        # Correction: a terminal state has value 0, which tells the critic directly that
        # falling is bad. A truncated episode still bootstraps from V(s').
        if terminated and get_recipe().zero_after_fall:
            value_next = tf.constant(0.0)
        td_target = reward + gamma * value_next
        # Correction: move V(s) toward the target, never the target toward V(s). This
        # needs the correction above: see "Why the lecture's program learns" in the
        # README.
        if get_recipe().constant_target:
            td_target = tf.stop_gradient(td_target)
        td_error = td_target - value
        value_loss = tf.square(td_error)

        # Minimizing this loss raises the action's probability if td_error is positive,
        # and lowers it otherwise. Why the logarithm? An action that is twice as likely
        # gets twice as many updates. The derivative of log(p) is 1 / p, which cancels
        # that. Without it, an action would be reinforced just for being sampled often.
        action_prob = policy_network(state[None])[0, action]
        policy_loss = -td_error * tf.math.log(action_prob)

    # Each loss updates only its own network, so td_error is a constant to the actor.
    policy_grads = tape.gradient(policy_loss, policy_network.trainable_variables)
    value_grads = tape.gradient(value_loss, value_network.trainable_variables)
    policy_grads, _ = tf.clip_by_global_norm(policy_grads, 10.0)
    # Correction: the lecture clips the critic's gradient too. That shrinks the one
    # large error at each termination, which must balance all the small ones before it
    # if the critic is to learn the expected return.
    if get_recipe().clip_critic:
        value_grads, _ = tf.clip_by_global_norm(value_grads, 10.0)
    policy_network.optimizer.apply(policy_grads, policy_network.trainable_variables)
    value_network.optimizer.apply(value_grads, value_network.trainable_variables)
    return td_error


def to_numpy(outputs: Any) -> Any:
    """Convert a tensor, or each one in a tuple or dict, to NumPy."""
    if tf.nest.is_nested(outputs):
        return tf.nest.map_structure(to_numpy, outputs)
    return None if outputs is None else np.asarray(outputs)[()]


def demonstrate_update(transitions: list[tuple]) -> None:
    """Print what the last transition's update does to a temporary pair of networks."""
    state, action, state_next, reward, terminated = transitions[-1]
    actor, critic = new_networks(seed)
    initialize_value(critic, transitions, gamma)
    prob_before = actor(state[None])[0, action]
    value_before = critic(state[None])[0, 0]
    td_error = updater(
        actor, critic, state, action, state_next, reward, gamma, terminated
    )
    prob_after = actor(state[None])[0, action]
    value_after = critic(state[None])[0, 0]
    print(f"One update of new networks, on the last random step ({terminated=}):")
    print("  TD error:", to_numpy(td_error))
    print(f"  Probability of its action: {prob_before:.4f} -> {prob_after:.4f}")
    print(f"  Value of its state: {value_before:.2f} -> {value_after:.2f}")


if MAIN:
    demonstrate_update(transitions)


# %% The episode loop
class Callback:
    """Subclass this to log, evaluate, change a hyperparameter or stop training."""

    def on_action(self, state: np.ndarray, action: int, probability: float) -> None:
        """Called after an action is sampled, and before env.step."""

    def on_update(self, td_error: Any) -> None:
        """Called with whatever updater returned, as NumPy values."""

    def on_episode_end(self, rewards: list[float], terminated: bool) -> bool | None:
        """Called with each episode's reward sum so far. Return True to stop."""


def predict_single(network: keras.Model, state: np.ndarray) -> tf.Tensor:
    """Return the network's output for one unbatched state."""
    return network(state[None])[0]


def train_policy_value_networks(
    env: gym.Env,
    policy_network: keras.Model,
    value_network: keras.Model,
    updater: Callable,
    n_episodes: int = 300,
    gamma: float | None = None,
    max_episode_steps: int | None = None,
    plot: bool = False,
    print_: bool = False,
    seed: int | None = None,
    callbacks: Sequence[Callback | animation.Dashboard] = (),
    compile_updater: bool = True,
) -> tuple[keras.Model, keras.Model, list[float]]:
    """Train both networks in place. Return them, and each episode's reward sum.

    gamma defaults to the critic's own. Without a seed, each call uses new random
    numbers. `plot` shows training live. Pass compile_updater=False if updater keeps
    Python state, such as a buffer.
    """
    gamma = float(get_gamma(value_network) if gamma is None else gamma)
    value_network.name = f"gamma_{gamma}"
    check_action_space(env)
    step_limit = get_step_limit(env, max_episode_steps)
    unchecked_traces.clear()
    predict = compiled(predict_single)  # compiled(f) does what f does, only faster.
    if compile_updater and not eager:
        updater = compiled(updater)
    state = seed_env(env, seed)
    initialize_value(value_network, take_random_steps(env, state, 5), gamma)
    rng = env.np_random
    if plot:
        dashboard = create_dashboard(env, policy_network, value_network, n_episodes)
        callbacks = [*callbacks, dashboard]

    rewards = []
    for episode in range(1, n_episodes + 1):
        state, _ = env.reset()
        episode_rewards = []
        for step in range(1, step_limit + 1):
            probabilities = predict(policy_network, state)
            action = rng.choice(len(probabilities), p=probabilities)
            for callback in callbacks:
                callback.on_action(state, action, probabilities[action])
            # To change the reward, wrap env: see "The reward" in the README.
            state_next, reward, terminated, truncated, _ = env.step(action)
            reward = float(reward)
            episode_rewards.append(reward)
            td_error = updater(
                policy_network,
                value_network,
                state,
                action,
                state_next,
                reward,
                gamma,
                terminated,
            )
            td_error = to_numpy(td_error)
            check_finite(td_error, episode, step, reward)
            for callback in callbacks:
                callback.on_update(td_error)
            if terminated or truncated:
                break
            state = state_next
        total = sum(episode_rewards)
        rewards.append(total)
        if print_:
            bar = "=" * (step // 15) + f" {step} steps"
            print(f"Episode {episode}/{n_episodes}. Reward sum: {total:<7.1f} {bar}")
        stops = [callback.on_episode_end(rewards, terminated) for callback in callbacks]
        if any(stops):
            break
    check_traces()
    if plot:
        dashboard.flush()
    return policy_network, value_network, rewards


# %% [markdown]
# Training samples its actions, so its rewards are noisy. We also evaluate the
# **greedy** policy, which always takes the most probable action.


# %%
def evaluate(
    policy: Callable, env: gym.Env, seed: int, n: int = 10, label: str = ""
) -> np.ndarray:
    """Return the reward sum of n episodes, and leave env as it was.

    policy maps a state to an action. Given a label, also print a summary.
    """
    totals = np.zeros(n)
    steps = np.zeros(n)
    with animation.preserve_env_state(env, int(seed)):
        seed_env(env, seed)
        for episode in range(n):
            state, _ = env.reset()
            for _ in range(get_step_limit(env)):
                action = policy(state)
                if isinstance(action, int):  # An output index, as greedy returns
                    check_action_space(env)
                state, reward, terminated, truncated, _ = env.step(action)
                totals[episode] += float(reward)
                steps[episode] += 1
                if terminated or truncated:
                    break
    if label:
        score = f"{totals.mean():5.1f} +- {totals.std():4.1f}"
        length = f"lasting {steps.mean():.1f} steps"
        print(f"{label:16} {score} (mean +- SD, {n} episodes), {length}")
    return totals


def greedy(network: keras.Model) -> Callable:
    """Return the policy that takes the action with the network's largest output."""
    predict = compiled(predict_single)
    return lambda state: int(predict(network, state).argmax())


def sample_random_action(state: np.ndarray) -> int:
    """Return a uniformly random action, whatever the state."""
    return env.action_space.sample()


# %% Checks
def check_action_space(env: gym.Env) -> None:
    """Raise unless env's actions are the indices 0, 1, ... of the network's outputs."""
    space = env.action_space
    if not isinstance(space, gym.spaces.Discrete) or space.start != 0:
        raise ValueError(
            f"env.action_space must be Discrete and start at 0, got {space}. Wrap env "
            "in TransformAction, or change how an output becomes an action."
        )


def get_step_limit(env: gym.Env, max_episode_steps: int | None = None) -> int:
    """Return the most steps to take. Without a time limit, it is the lecture's 500."""
    if max_episode_steps:
        time_limit = env.spec and env.spec.max_episode_steps
        if time_limit and max_episode_steps > time_limit:
            raise ValueError(
                f"{max_episode_steps=} exceeds env's time limit of {time_limit}. "
                "Pass max_episode_steps to gym.make too."
            )
        return max_episode_steps
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            return sys.maxsize
        env = env.env
    return 500


def check_finite(td_error: Any, episode: int, step: int, reward: float) -> None:
    """Raise if updater returned NaN or infinity, so that such a run is never saved."""
    for output in tf.nest.flatten(td_error):
        if output is not None and not np.isfinite(output).all():
            raise FloatingPointError(
                f"The TD error is {td_error} at {episode=}, {step=}, with {reward=}. "
                "If the reward is finite, lower the learning rate or bias_scale."
            )


# %% [markdown]
# ### Compiling
# TensorFlow spends far longer dispatching each small operation than computing it. So we
# have it **trace** a function: run it once on placeholders, record the operations as a
# graph, and compile that into one fast program. The usual way is `tf.function`, but
# with that alone a step takes 3 to 5 times as long as it does with `compiled`.
#
# After the trace, the program runs and the Python does not:
# - A `print` in `updater` prints only during a trace.
# - Anything but an argument or a `tf.Variable` is frozen at its first value. So we
#   trace again at intervals and at the end, and raise if the trace has become stale.
# - An `if` can test `terminated`, since True and False each get a trace. It cannot test
#   a tensor: use `tf.where` for that.

# %%
programs: dict[str, tf.types.experimental.ConcreteFunction] = {}
unchecked_traces: set[Trace] = set()  # Those that have run since their last check
TRACING_ADVICE = (
    "Pass a changing value as an argument or keep it in a tf.Variable, or train with "
    '--eager or compile_updater=False. See "Compiling" in main.py.'
)
TRACING_ERRORS = r"[Ss]ymbolic|out of scope|XLA|tf\.function|OBJECT array|type int"


def renumber_names(text: str) -> str:
    """Replace the counter in each name, such as dense_7, with the name's index."""
    indices: dict[str, int] = {}

    def renumber(match: re.Match) -> str:
        index = indices.setdefault(match[0], len(indices))
        return match["data"] or re.sub(r"[_-]?\d+", "", match[0]) + f"#{index}"

    name = r'\b[\w.]+/|\b[^\W\d]\w*[_-]\d\w*|"\d+"'  # A scope, a numbered op, or an id
    return re.sub(f"(?P<data>tensor_content: .*)|{name}", renumber, text)


def describe_graph(graph: tf.Graph) -> str:
    """Return a text that is equal for graphs that differ only in their names."""
    definition = graph.as_graph_def()
    nodes = renumber_names("".join(map(str, definition.node)))
    functions = [renumber_names(str(x)) for x in definition.library.function]
    return nodes + "".join(sorted(functions))


def describe_variables(function: Callable) -> str:
    """Return the Python objects that a function names, and their contents, as text."""
    values = [function, getattr(function, "__self__", None)]
    with suppress(TypeError):  # A callable object has no closure.
        variables = inspect.getclosurevars(inspect.unwrap(function))
        values += [*variables.globals.values(), *variables.nonlocals.values()]
    values = [value for value in values if not inspect.ismodule(value)]
    return repr([(value, getattr(value, "__dict__", None)) for value in values])


class Trace:
    """A function, compiled for inputs like these. The last inputs go by `keywords`."""

    def __init__(self, function: Callable, inputs: list, keywords: list[str]) -> None:
        self.function = function
        # TensorFlow would make a placeholder of NumPy's bool, but not of Python's.
        self.inputs = [bool(x) if isinstance(x, np.bool) else x for x in inputs]
        self.keywords = keywords
        concrete = self.trace()
        self.graph_text = describe_graph(concrete.graph)
        if "seed2" in self.graph_text:  # XLA would ignore the seed of a tf.random op.
            concrete = self.trace(jit_compile=False)
        # TensorFlow never frees a program's memory, so reuse one with the same graph.
        self.program = programs.setdefault(self.graph_text, concrete).inference_fn
        self.variables = concrete.captured_inputs
        self.structure = concrete.structured_outputs
        self.call_count = 0
        self.next_check = 256

    def trace(self, jit_compile: bool = True) -> tf.types.experimental.ConcreteFunction:
        """Run the Python function on placeholders, and return its graph."""
        positional_count = len(self.inputs) - len(self.keywords)
        function = self.function
        if hasattr(function, "python_function"):  # @tf.function would reuse its trace.
            function = tf.function(function.python_function)

        # With autograph, an edit that you save during a run could change that run.
        @tf.function(jit_compile=jit_compile, autograph=False)
        def call(*inputs: object) -> object:
            keywords = zip(self.keywords, inputs[positional_count:], strict=True)
            return function(*inputs[:positional_count], **dict(keywords))

        with animation.defer_interrupt():
            return call.get_concrete_function(*self.inputs)

    def check(self) -> None:
        """Raise if the Python function now differs, or has a side effect."""
        unchecked_traces.discard(self)
        variables_before = describe_variables(self.function)
        concrete = self.trace()
        if (
            describe_graph(concrete.graph) != self.graph_text
            or list(map(id, concrete.captured_inputs)) != list(map(id, self.variables))
            or describe_variables(self.function) != variables_before
        ):
            name = getattr(self.function, "__name__", self.function)
            cause = f"{name} uses Python state that changes, but compiling froze it."
            raise RuntimeError(f"{cause} {TRACING_ADVICE}")

    def run(self, tensors: list[tf.Tensor]) -> Any:
        """Run the program, and return its outputs as NumPy values."""
        self.call_count += 1
        if self.call_count == self.next_check:  # A check costs about 500 steps.
            self.next_check = min(4 * self.call_count, self.call_count + 50_000)
            self.check()
        unchecked_traces.add(self)
        outputs = self.program.call_flat(*tensors, *self.variables)  # The fastest call
        if isinstance(self.structure, tf.Tensor):
            return outputs[0].numpy()
        arrays = (output.numpy() for output in outputs or [])
        return tf.nest.map_structure(
            lambda leaf: None if leaf is None else next(arrays), self.structure
        )


def check_traces() -> None:
    """Raise if any compiled function has run with a stale trace."""
    while unchecked_traces:
        unchecked_traces.pop().check()


@lru_cache(maxsize=32)  # Tensors are slow to create, and most are needed again.
def make_cached_tensor(data: bytes, dtype: np.dtype, shape: tuple) -> tf.Tensor:
    """Return a tensor with these contents. float64 becomes the networks' float32."""
    array = np.frombuffer(data, dtype).reshape(shape)
    return tf.constant(array, tf.float32 if dtype == np.float64 else None)


def compiled(function: Callable) -> Callable:
    """Return the same function, but fast, and returning NumPy in place of tensors."""
    traces = {}  # One for each signature: the networks, bools, dtypes and shapes

    def call(*arguments: object, **keywords: object) -> Any:
        inputs = []
        tensors = []
        signature: tuple = tuple(keywords)
        try:
            for argument in [*arguments, *keywords.values()]:
                if isinstance(argument, (keras.Model, bool, np.bool)):
                    inputs.append(argument)
                    signature += (argument,)
                else:
                    x = np.asarray(argument)
                    tensor = make_cached_tensor(x.tobytes(), x.dtype, x.shape)
                    inputs.append(tensor)
                    tensors.append(tensor)
                    signature += (x.dtype, x.shape)
            if signature not in traces:
                traces[signature] = Trace(function, inputs, list(keywords))
            return traces[signature].run(tensors)
        except Exception as error:
            if re.search(TRACING_ERRORS, str(error)):
                error.add_note(f"Tracing can cause this error. {TRACING_ADVICE}")
            raise

    return call


# %% Files
def check_writable(paths: Iterable[Path]) -> None:
    """Exit unless each path can be written."""
    for path in paths:
        directory = next(x for x in path.absolute().parents if os.path.exists(x))
        if not directory.is_dir() or not os.access(directory, os.W_OK):
            sys.exit(f"Error: cannot save {path}: {directory} is no writable directory")
        if path.is_dir() or (path.exists() and not os.access(path, os.W_OK)):
            sys.exit(f"Error: cannot save {path}: it is write-protected or a directory")


def save_files(writers: dict[Path, Callable], outdated: Iterable[Path] = ()) -> None:
    """Write every path with its function, or none. Then delete other outdated paths."""
    check_writable(writers)
    temporary_paths = {}
    with animation.defer_interrupt():
        for path, write in writers.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_paths[path] = path.with_name(f".new{os.getpid()}-{path.name}")
            write(temporary_paths[path])
        for path, temporary_path in temporary_paths.items():
            temporary_path.replace(path)
        for path in set(outdated) - set(writers):
            path.unlink(missing_ok=True)
        print("Saved", ", ".join(map(str, writers)))


def make_statistics_writer(env: gym.Env, path: Path) -> dict[Path, Callable]:
    """Return the entry for save_files that saves env's normalizers, if it has any."""
    statistics = animation.get_statistics(env)
    arrays = {name: getattr(*source) for name, source in statistics.items()}
    return {path: partial(np.savez, **arrays)} if arrays else {}


def load_statistics(env: gym.Env, path: Path) -> None:
    """Restore the running statistics of env's normalizing wrappers."""
    statistics = animation.get_statistics(env)
    arrays = dict(np.load(path)) if path.exists() else {}
    if arrays.keys() != statistics.keys():
        raise ValueError(
            f"env needs the normalization statistics {list(statistics)}, but the run "
            f"has {list(arrays)} in {path}. Wrap env as it was in training."
        )
    for name, (running_statistics, field) in statistics.items():
        setattr(running_statistics, field, arrays[name])


def save_run(actor: keras.Model, critic: keras.Model, rewards: list[float]) -> None:
    """Save a run on env, under the names in the settings."""
    check_traces()
    statistics_path = Path(output_directory, file_normalization)
    writers = {
        Path(output_directory, file_rewards): partial(np.save, arr=rewards),
        Path(output_directory, file_policy): actor.save,
        Path(output_directory, file_value): critic.save,
    }
    writers |= make_statistics_writer(env, statistics_path)
    save_files(writers, outdated=[statistics_path])


def load_rewards(name: str | Path) -> list[float]:
    """Return the saved reward sum of each episode."""
    return [float(reward) for reward in np.load(name)]


def load_run() -> tuple[keras.Model, keras.Model, list[float]]:
    """Return what save_run saved, and restore env's normalization statistics."""
    try:
        actor = keras.models.load_model(Path(output_directory, file_policy))
        critic = keras.models.load_model(Path(output_directory, file_value))
        rewards = load_rewards(Path(output_directory, file_rewards))
        load_statistics(env, Path(output_directory, file_normalization))
    except Exception as error:
        names = f"{file_policy}, {file_value} and {file_rewards}"
        sys.exit(f"Error: cannot reload {names} from '{output_directory}'. {error}")
    return actor, critic, rewards


def confirm_save(rewards: list[float], would_write: bool) -> bool:
    """After Ctrl-C, ask whether to save the run. Anything but a yes means no."""
    print(f"\nStopped early. Episodes finished: {len(rewards)}.")
    in_terminal = sys.stdin.isatty() and sys.stdout.isatty()
    if rewards and would_write and in_terminal:
        print("Save this run, in place of any earlier one? [y/N] ", end="", flush=True)
        with suppress(KeyboardInterrupt):
            answer = sys.stdin.readline()  # With a window open, input() misses Ctrl-C.
            if answer.strip().lower() in ["y", "yes"]:
                return True
    print("Nothing will be saved.")
    return False


# %% [markdown]
# ### Retrain or reload


# %%
RESTART_MESSAGE = "Starting afresh. To keep an edit, rerun from the networks' cell."


class History(Callback):
    """Keeps each episode's reward sum, so that Ctrl-C does not lose them."""

    def __init__(self) -> None:
        self.rewards: list[float] = []

    def on_episode_end(self, rewards: list[float], terminated: bool) -> None:
        self.rewards = rewards


def create_dashboard(
    env: gym.Env,
    actor: keras.Model,
    critic: keras.Model,
    n_episodes: int,
    window: bool = True,
    recording: bool = False,
) -> animation.Dashboard:
    """Return the callback that shows training in a window, or records it."""
    networks = compiled(actor), compiled(critic)
    read_gamma = partial(get_gamma, critic)
    return animation.Dashboard(
        env, *networks, n_episodes, read_gamma, window, recording
    )


# %%
if MAIN:
    plot_paths = {}
    for name in ["rewards", "policy", "value"]:
        plot_paths[name] = Path(output_directory, "figures", f"{name}.png")
    if save:
        check_writable(plot_paths.values())
    if save and retrain:
        file_names = [file_rewards, file_policy, file_value, file_normalization]
        check_writable(Path(output_directory, name) for name in file_names)
    if record:
        check_writable([Path(record)])

    if not retrain:
        policy_network, value_network, rewards = load_run()
    elif used_networks:  # A notebook is running this cell again.
        print(RESTART_MESSAGE)
        if policy_network in used_networks:
            policy_network, _ = new_networks(seed)
        if value_network in used_networks:
            _, value_network = new_networks(seed)
    used_networks = [policy_network, value_network]

    history = History()
    callbacks: list = [history]  # Add your own here.
    dashboard = None
    if visualize or record:
        episode_count = n_episodes if retrain else len(rewards)
        dashboard = create_dashboard(
            env, policy_network, value_network, episode_count, visualize, bool(record)
        )
        callbacks.append(dashboard)

    keep_run = True
    if retrain:
        keras.utils.set_random_seed(int(seed))
        try:
            policy_network, value_network, rewards = train_policy_value_networks(
                env,
                policy_network,
                value_network,
                updater,
                n_episodes,
                gamma,
                print_=True,
                seed=seed,
                callbacks=callbacks,
            )
        except KeyboardInterrupt:  # Ctrl-C
            rewards = history.rewards
            keep_run = confirm_save(rewards, would_write=save or bool(record))
        if save and keep_run:
            with animation.defer_interrupt():
                save_run(policy_network, value_network, rewards)
                for path in plot_paths.values():  # They show the previous run.
                    path.unlink(missing_ok=True)
    if dashboard:
        dashboard.start_demo(rewards)

# %%
if MAIN:
    evaluate(greedy(policy_network), env, seed, label="Greedy policy:")
    evaluate(sample_random_action, env, seed, label="Random pushing:")

# %% [markdown]
# ## Plot the results
# With a reward of 1 per step, an episode's undiscounted return is its length. It starts
# at about 22, as it does for random actions, and rises to the time limit of 500.

# %%
if MAIN:
    plots = {"rewards": animation.plot_rewards(env, rewards)}
    can_sweep = animation.can_render(env, "the policy and value plots")

# %% [markdown]
# Now sweep the angle, with the rest of the state at 0. The actor pushes toward the side
# that the pole leans to, which moves the cart back under it.

# %%
if MAIN and can_sweep:
    plots["policy"] = animation.Angle_policy_animation(policy_network, env).figure

# %% [markdown]
# The curve is the critic's estimate. Each point is a **Monte Carlo return**: the mean
# of the actual returns when the actor starts from that angle. Where the critic is
# accurate, the two agree. It is trained only on states that the policy visits, so
# compare them near upright, and try `--episodes 3 --no-save` too.

# %%
if MAIN and can_sweep:
    print("Estimating Monte Carlo returns for the value plot...", flush=True)
    critic_gamma = get_gamma(value_network)
    estimate = dashboard.estimate_returns if dashboard else animation.estimate_returns
    returns = estimate(env, compiled(policy_network), critic_gamma)
    sweep = animation.Angle_value_animation(value_network, env, critic_gamma, returns)
    plots["value"] = sweep.figure

# %%
if MAIN:
    if save and keep_run:
        save_files({plot_paths[name]: plots[name].savefig for name in plots})
    if record and dashboard and dashboard.recorder and keep_run:
        save_files({Path(record): dashboard.save_recording})
    show_figures = dashboard.show_figures if dashboard else animation.show_figures
    show_figures(list(plots.values()))
