"""Extract four feedback gains from the saved actor, and compare them with an LQR's.

Run `python main.py`, and then `python figures/controller.py` in the same directory.
"""

import argparse
import sys
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import main  # First, since it configures TensorFlow

# isort: split
import gymnasium as gym
import keras
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure

import animation
from animation import BLUE, GREEN, GREY, ORANGE, Network

file_plot = "figures/controller.png"
n_episodes = 20  # For each score
impulse = 1.0  # The pole's initial angular velocity, in rad/s
response_seconds = 10  # How long to follow the response to the impulse
recovery_seconds = 4  # A rollout that lasts this long counts as a recovery.
MIN_LINEAR_AGREEMENT = 0.98  # The fraction of the phase plane that counts as linear


# ---- Four gains
# The actor's *switching surface* is the set of states in which both actions are equally
# probable. Near upright it is roughly a plane, gains @ state = 0. That gives a linear
# policy with no network: push right when gains @ state is positive. Only the sign
# matters, so we scale the gains to make the angle's 1.


def predict_probabilities(
    actor: Network, env: gym.Env, states: np.ndarray
) -> np.ndarray:
    """Return the actor's action probabilities in each of these true states."""
    return np.asarray(actor(animation.get_observations(env, states)), dtype=float)


def find_switching_angle(actor: Network, env: gym.Env, state: np.ndarray) -> float:
    """Return the angle above which the actor prefers pushing right, or NaN if none."""
    angles = animation.get_sweep_angles(env)
    states = state + animation.make_angle_states(angles)
    left, right = predict_probabilities(actor, env, states).T
    (crossings,) = np.nonzero((right <= left)[:-1] & (right > left)[1:])
    if len(crossings) == 0:
        return np.nan
    index = crossings[np.abs(angles[crossings]).argmin()]
    pair = [index, index + 1]
    return float(np.interp(0, np.log(right[pair] / left[pair]), angles[pair]))


def compute_gains(actor: Network, env: gym.Env) -> np.ndarray:
    """Return the gains, by central differences of the switching angle."""
    gains = np.ones(4)
    for index, offset in {0: 0.25, 1: 0.25, 3: 0.5}.items():  # m, m/s, rad/s
        state = offset * np.eye(4)[index]
        forward = find_switching_angle(actor, env, state)
        backward = find_switching_angle(actor, env, -state)
        gains[index] = (backward - forward) / (2 * offset)
    return gains


def make_linear_policy(gains: np.ndarray, env: gym.Env) -> Callable:
    """Return the policy with no network, which reads env's true state."""
    return lambda _: int(gains @ animation.get_true_state(env) > 0)


def score_policy(policy: Callable, env: gym.Env, seed: int) -> tuple[float, float]:
    """Return a policy's mean episode length, and the cart's mean |x|."""
    distances = []

    def log_and_act(observation: np.ndarray) -> int:
        distances.append(abs(animation.get_true_state(env)[0]))
        return policy(observation)

    main.evaluate(log_and_act, env, seed, n_episodes)
    return len(distances) / n_episodes, float(np.mean(distances))


def print_gains(name: str, gains: np.ndarray) -> None:
    print(f"{name:6}", *[f"{gain:9.3f}" for gain in gains])


# ---- A linear-quadratic regulator (LQR)
# Linearize the cart-pole as next state = A s + B u, where s is the state and u is the
# force in newtons. The LQR minimizes the sum, over all steps, of s Q s + R u u. The
# optimal force is then also a weighted sum of the state. We take Q to be the identity
# matrix, and R to be 1.


def linearize_dynamics(env: gym.Env) -> tuple[np.ndarray, np.ndarray]:
    """Return A and B, by central differences of Gymnasium's own step."""
    base_env = animation.get_base_env(animation.copy_env(env.unwrapped))

    def step_from(state: np.ndarray, action: int) -> np.ndarray:
        base_env.state = state
        base_env.step(action)
        return animation.get_true_state(base_env)

    def step_unforced(state: np.ndarray) -> np.ndarray:
        return (step_from(state, 0) + step_from(state, 1)) / 2  # The forces cancel.

    epsilon = 1e-4
    differences = [step_unforced(x) - step_unforced(-x) for x in epsilon * np.eye(4)]
    A = np.column_stack(differences) / (2 * epsilon)
    upright = np.zeros(4)
    B = (step_from(upright, 1) - step_from(upright, 0)) / (2 * base_env.force_mag)
    return A, B


def compute_lqr_gains(env: gym.Env) -> np.ndarray:
    """Return the LQR's gains, scaled so that the angle's is 1."""
    A, B = linearize_dynamics(env)
    Q = np.eye(4)
    R = 1
    P = Q
    for _ in range(5000):  # Iterate the Riccati equation until it converges.
        K = (B @ P @ A) / (R + B @ P @ B)
        P = Q + A.T @ P @ (A - np.outer(B, K))
    return K / K[2]


# ---- The plot
# On the left is the phase plane of the angle and the angular velocity, with the cart at
# rest at x = 0. On the right is the impulse response.


def make_state_grid(env: gym.Env, column_count: int, row_count: int) -> np.ndarray:
    """Return states with a row per angular velocity and a column per angle."""
    max_angle = min(animation.find_terminal_angle(env), np.pi)
    states = np.zeros((row_count, column_count, 4))
    states[:, :, 2] = np.linspace(-max_angle, max_angle, column_count)
    states[:, :, 3] = np.linspace(-3, 3, row_count)[:, None]
    return states


@dataclass
class PolicyGrid:
    """A grid of states, and the actor's probability of pushing right in each."""

    states: np.ndarray
    right_probabilities: np.ndarray


def compute_policy_grid(actor: Network, env: gym.Env) -> PolicyGrid:
    """Evaluate the actor on a fine grid. Setting this many states takes seconds."""
    states = make_state_grid(env, 81, 121)
    probabilities = predict_probabilities(actor, env, states.reshape(-1, 4))
    return PolicyGrid(states, probabilities[:, 1].reshape(states.shape[:2]))


def find_recoveries(actor: Network, env: gym.Env, states: np.ndarray) -> np.ndarray:
    """Return whether the greedy actor avoids termination, from each state of a grid."""

    def policy(observations: np.ndarray) -> np.ndarray:
        return np.argmax(actor(observations), axis=1)

    max_steps = round(recovery_seconds / animation.get_base_env(env).tau)
    starts = states.reshape(-1, 4)
    rollouts = animation.run_rollouts_from(starts, env, policy, max_steps)
    recovered = [len(rewards) == max_steps for rewards in rollouts]
    return np.reshape(recovered, states.shape[:2])


def simulate_response(policy: Callable, env_copy: gym.Env) -> tuple[np.ndarray, bool]:
    """Return the states that follow the impulse, and whether the last is terminal."""
    observation = animation.set_state(env_copy, [0, 0, 0, impulse])
    trajectory = [animation.get_true_state(env_copy)]
    for _ in range(round(response_seconds / animation.get_base_env(env_copy).tau)):
        observation, _, terminated, _, _ = env_copy.step(policy(observation))
        trajectory.append(animation.get_true_state(env_copy))
        if terminated:
            break
    return np.array(trajectory), terminated


def draw_phase_plane(
    ax: Axes,
    actor: Network,
    env: gym.Env,
    grid: PolicyGrid,
    gains: np.ndarray,
    trajectory: np.ndarray,
) -> None:
    """Draw the policy, the switching line, the recoverable region and a trajectory."""
    angles = grid.states[0, :, 2]
    velocities = grid.states[:, 0, 3]
    cmap = LinearSegmentedColormap.from_list("actions", [BLUE, "white", ORANGE])
    mesh = ax.pcolormesh(
        angles, velocities, grid.right_probabilities, cmap=cmap, clim=(0, 1), alpha=0.6
    )
    plt.colorbar(mesh, ax=ax, label="Probability of pushing right", ticks=[0, 0.5, 1])
    ax.contour(angles, velocities, grid.states @ gains, [0], colors=GREEN, linewidths=3)

    coarse_states = make_state_grid(env, 17, 49)
    recovered = find_recoveries(actor, env, coarse_states)
    if recovered.any() and not recovered.all():
        x = coarse_states[0, :, 2]
        y = coarse_states[:, 0, 3]
        ax.contour(x, y, recovered, [0.5], colors="black", linestyles="--")
        ax.plot([], [], "k--", label=f"Inside: lasts {recovery_seconds} s")
    elif not recovered.any():
        ax.plot([], [], " ", label=f"No state lasts {recovery_seconds} s")
    ax.plot([], [], color=GREEN, lw=3, label="Linear switching line")
    ax.axhline(0, color=GREY, ls=":", lw=2, label="The lecture's sweep")
    # After 0.6 s the trajectory only chatters along the switching line.
    transient = trajectory[: round(0.6 / animation.get_base_env(env).tau)]
    label = "Impulse response, first 0.6 s"
    ax.plot(transient[:, 2], transient[:, 3], "k-o", markevery=[0], label=label)
    ax.locator_params("x", nbins=5)
    ax.set(xlim=(angles[0], angles[-1]), ylim=(velocities[0], velocities[-1]))
    ax.set(xlabel="Pole angle (rad)", ylabel="Angular velocity (rad/s)")
    ax.set_title("The actor in the phase plane", pad=58)
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 0.99), ncols=2)


def draw_response(
    axes: dict, env: gym.Env, name: str, color: str, response: tuple[np.ndarray, bool]
) -> None:
    """Draw one policy's cart position and pole angle against time."""
    trajectory, terminated = response
    seconds = np.arange(len(trajectory)) * animation.get_base_env(env).tau
    label = f"{name} (terminal at ×)" if terminated else name
    width = 3.5 if color == "black" else 1.5  # So that neither hides the other
    for ax, values in (
        (axes["cart"], trajectory[:, 0]),
        (axes["pole"], trajectory[:, 2]),
    ):
        ax.plot(seconds, values, color=color, lw=width, label=label)
        if terminated:
            ax.plot(seconds[-1], values[-1], "x", color=color, ms=14, mew=3)


@animation.apply_style()
def plot_controller(
    actor: Network, greedy: Callable, env: gym.Env, grid: PolicyGrid, gains: np.ndarray
) -> Figure:
    """Draw the phase plane and the impulse responses."""
    figure, axes = plt.subplot_mosaic(
        [["plane", "cart"], ["plane", "pole"]],
        figsize=(13, 6.5),
        width_ratios=[1.15, 1],
        layout="constrained",
    )
    with animation.preserve_env_state(env):
        actor_response = simulate_response(greedy, animation.copy_env(env))
        env_copy = animation.copy_env(env)
        linear_policy = make_linear_policy(gains, env_copy)
        linear_response = simulate_response(linear_policy, env_copy)
    draw_phase_plane(axes["plane"], actor, env, grid, gains, actor_response[0])
    draw_response(axes, env, "Actor", "black", actor_response)
    draw_response(axes, env, "Linear policy", GREEN, linear_response)
    axes["cart"].set_ylabel("Cart position (m)")
    axes["pole"].set(xlabel="Time (s)", ylabel="Pole angle (rad)")
    axes["cart"].set_title(f"Impulse response ({impulse:g} rad/s)", pad=58)
    axes["cart"].legend(loc="lower center", bbox_to_anchor=(0.5, 0.99), ncols=2)
    return figure


def compute_agreement(grid: PolicyGrid, gains: np.ndarray) -> float:
    """Return the fraction of the grid where the linear and greedy policies agree."""
    agrees = (grid.right_probabilities > 0.5) == (grid.states @ gains > 0)
    return float(agrees.mean())


def reward_depends_on_position(env: gym.Env) -> bool:
    """Return whether the reward varies with the cart's position."""
    positions = np.linspace(-0.9, 0.9, 7) * animation.get_base_env(env).x_threshold
    states = np.outer(positions, [1, 0, 0, 0])
    rollouts = animation.run_rollouts_from(states, env, lambda x: [0] * len(x), 1)
    return bool(np.ptp(rollouts) > 0)


# ---- The report. A measurement of this actor selects each sentence that it prints.


def print_wrapped(text: str) -> None:
    print(textwrap.fill(text, 80))


def print_report() -> None:
    """Load the actor, print its gains and scores, and draw the plot."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--output-dir", default=main.output_directory, help="holds the saved run"
    )
    output_directory = Path(parser.parse_args().output_dir)
    env = main.env
    render_error = animation.get_render_error(env)
    if render_error:
        sys.exit(f"Error: this script needs copies of a cart-pole, but {render_error}")
    try:
        network = keras.models.load_model(output_directory / main.file_policy)
        main.load_statistics(env, output_directory / main.file_normalization)
    except Exception as error:
        sys.exit(f"Error: this script needs a run that main.py has saved. {error}")
    main.check_writable([output_directory / file_plot])
    actor = main.compiled(network)
    greedy = main.greedy(network)

    actor_length, distance = score_policy(greedy, env, main.seed)
    random_length, _ = score_policy(main.sample_random_action, env, main.seed)
    if actor_length < 2 * random_length:
        sys.exit(
            f"Error: this actor lasts {actor_length:.0f} steps, and random actions "
            f"{random_length:.0f}, so it is no controller yet; train for longer"
        )
    gains = compute_gains(actor, env)
    if not np.isfinite(gains).all():
        sys.exit(f"Error: this actor has no switching angle in some states: {gains=}")
    linear_length, _ = score_policy(make_linear_policy(gains, env), env, main.seed)

    print(f"{'':6}  position  velocity     angle ang. vel.")
    print_gains("Gains", gains)
    print_gains("LQR", compute_lqr_gains(env))
    print("The linear policy pushes right when gains @ state > 0.")
    print(f"Mean length of {n_episodes} episodes:")
    print(f"  Actor:         {actor_length:5.1f}")
    print(f"  Linear policy: {linear_length:5.1f}")
    print_wrapped(
        "Any similarity between the two sets of gains depends on the LQR's weights "
        "(Q = I and R = 1), and on our input_sizes."
    )

    grid = compute_policy_grid(actor, env)
    figure = plot_controller(actor, greedy, env, grid, gains)
    agreement = compute_agreement(grid, gains)
    print(f"The two policies agree in {agreement:.1%} of the phase plane.")
    if agreement >= MIN_LINEAR_AGREEMENT and gains[3] > 0:
        print_wrapped(
            "So the actor's switching line is nearly straight: it is a bang-bang PD "
            "controller, which pushes at full force by the sign of a weighted sum."
        )
    else:
        print("So the linear policy is only a rough approximation of this actor.")
    print("The lecture's sweep is the slice of the plane at zero angular velocity.")
    print("The plane has the cart at rest. Once it moves, the switching line shifts.")
    print(f"The actor keeps the cart at a mean |x| of {distance:.2f} m.")
    if distance >= 0.08 and actor_length >= 200 and not reward_depends_on_position(env):
        print("It drifts, because the reward does not depend on the position.")
    main.save_files({output_directory / file_plot: figure.savefig})
    animation.show_figures([figure])


if __name__ == "__main__":
    print_report()
