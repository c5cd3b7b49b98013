"""The plots show the networks' outputs, and showing them changes no result."""

import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import keras
import numpy as np
import pytest
from conftest import (
    MAIN,
    ROOT,
    assert_same_weights,
    make_cart_pole,
    run_script,
    wait_for_exit,
    wait_for_line,
)
from PIL import Image
from reference import get_bar_extents, is_drawn, run_episode, stub_actor, stub_critic

import animation
import main

STATES = np.array([[0, 0, angle, 0] for angle in np.radians(np.linspace(-24, 24, 101))])
SHORT_RUN = "--episodes 3 --gamma 0.9"
GAMMA_ARGUMENT = r"gamma, print_=True"


def test_sweeps_follow_the_networks_during_training():
    policy, value = main.new_networks(0)
    bars = animation.Angle_policy_animation(policy)
    curve = animation.Angle_value_animation(value)
    snapshots, artist_counts = [], []
    for _ in range(2):
        left = policy(STATES).numpy()[:, 0]
        left_extents = get_bar_extents(bars.animate().left)
        right_extents = get_bar_extents(bars.right)
        np.testing.assert_allclose(left_extents, np.c_[0 * left, left], atol=1e-6)
        np.testing.assert_allclose(right_extents, np.c_[left, 0 * left + 1], atol=1e-6)
        drawn = curve.animate().line.get_xydata()
        np.testing.assert_allclose(drawn, np.c_[STATES[:, 2], value(STATES)], atol=1e-4)
        snapshots.append(np.c_[left_extents[:, 1], drawn[:, 1]])
        main.updater(policy, value, STATES[70], 0, STATES[80], 1.0, 0.99, True)
        artist_counts.append(len(bars.ax.get_children() + curve.ax.get_children()))
    assert artist_counts[0] == artist_counts[1]
    assert (np.abs(snapshots[0] - snapshots[1]).max(axis=0) > 1e-3).all()


def test_legend_colors_match_the_actions():
    sweep = animation.Angle_policy_animation(stub_actor)
    sweep.figure.canvas.draw()
    pixels = np.asarray(sweep.figure.canvas.buffer_rgba())[::-1]
    legend = sweep.ax.get_legend()
    names = [text.get_text() for text in legend.get_texts()]
    for name, angle in ("Push left", STATES[35, 2]), ("Push right", STATES[65, 2]):
        x, y = sweep.ax.transData.transform((angle, 0.5)).astype(int)
        color = legend.legend_handles[names.index(name)].get_facecolor()
        assert pixels[y, x] / 255 == pytest.approx(color, abs=0.01)


def test_animators_accept_a_plain_keras_model():
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    line = animation.Angle_value_animation(model).animate().line
    np.testing.assert_allclose(line.get_ydata(), model(STATES)[:, 0], atol=1e-6)


def test_value_axis_starts_at_0_and_only_expands():
    sweep = animation.Angle_value_animation(lambda s: stub_critic(s) / 100, gamma=0.99)
    assert sweep.ax.get_ylim()[0] == 0 and sweep.ax.get_ylim()[1] >= 100
    for factor in 50, -3, 1:
        sweep.value_network = lambda states, factor=factor: factor * stub_critic(states)
        low, high = sweep.animate().ax.get_ylim()
        assert low <= min(0, 100 * factor) and high >= 5000


@pytest.mark.parametrize(
    "gamma, suffix", [(0.999, "return"), (0.9999, "5000 steps"), (1, "5000 steps")]
)
def test_legend_says_when_rollouts_are_truncated(gamma, suffix):
    sweep = animation.Angle_value_animation(stub_critic, main.env, gamma, np.ones(21))
    assert sweep.points.get_label().endswith(suffix)


@pytest.mark.parametrize(
    "threshold, x_limit, last_point, label",
    [(45, 90, 42.75, "±0.785"), (120, 180, 114, "±2.09"), (np.inf, 180, 171, "none")],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_sweeps_follow_the_terminal_angle(threshold, x_limit, last_point, label):
    env = make_cart_pole().unwrapped  # The checker knows only the default angles.
    env.theta_threshold_radians = np.radians(threshold)
    figure = animation.plot_results(env, stub_actor, stub_critic, [20.0], 0.5)
    figure.canvas.draw()
    pixels = np.asarray(figure.canvas.buffer_rgba())
    _, policy, value = figure.axes
    curve, points = [np.degrees(line.get_xdata()) for line in value.lines]
    expected = [-x_limit, x_limit, last_point]
    assert [curve[0], curve[-1], points[-1]] == pytest.approx(expected)
    for ax in policy, value:
        assert np.degrees(ax.get_xlim()) == pytest.approx(expected[:2], rel=0.02)
        assert label in ax.get_xlabel()
    for angle in np.radians([0.2, 0.4, 0.6, 0.8]) * x_limit:
        is_unshaded = angle < np.radians(threshold)
        assert is_drawn(pixels, policy, (angle, 0.5), animation.ORANGE) == is_unshaded


def test_sweeps_follow_a_wrappers_terminal_angle():
    class StrictAngle(gym.Wrapper):
        def step(self, action):
            state, reward, terminated, *rest = self.env.step(action)
            return state, reward, terminated or abs(state[2]) > 0.15, *rest

    env = gym.wrappers.Autoreset(StrictAngle(make_cart_pole()))
    sweep = animation.Angle_value_animation(stub_critic, env, 0.9, np.ones(21))
    assert sweep.ax.get_xlabel().endswith("±0.15")
    assert sweep.points.get_xdata()[-1] == pytest.approx(0.95 * 0.15, abs=1e-4)


def test_plot_results_draws_three_plots_with_returns():
    def always_right(states):
        return np.tile([0, 1], (len(states), 1))

    figure = animation.plot_results(main.env, always_right, stub_critic, [9, 30], 0.9)
    figure.canvas.draw()
    pixels = np.asarray(figure.canvas.buffer_rgba())
    rewards, policy, value = figure.axes
    assert is_drawn(pixels, rewards, (2, 30), animation.SKY)
    assert is_drawn(pixels, policy, (0, 0.1), animation.ORANGE)
    assert is_drawn(pixels, value, (0, 100), "black")
    for angle in np.radians([-11.4, 0, 11.4]):
        expected = run_episode(main.env, lambda state: 1, 0.9, angle=angle)
        assert is_drawn(pixels, value, (angle, expected), animation.GREEN)


def test_moving_average():
    averages = animation.compute_moving_average([2, 4, 9, 1], 2)
    assert averages.tolist() == [2, 3, 6.5, 5]


@pytest.mark.parametrize(
    "action, value, td_error, text", [(0, 20.0, -3, "Worse"), (1, 80.0, 0.5, "Better")]
)
def test_cart_shows_action_value_and_td_error(action, value, td_error, text):
    cart = animation.CartPanel(animation.create_axes(), main.env, "Value")
    frame = animation.Frame(np.zeros(4), "", action, None, value, td_error)
    cart.update(frame, (0, 100), False)
    assert (np.sign(cart.action_arrow.get_xy()[:, 0]) == 2 * action - 1).all()
    assert cart.td_error_text.get_text().startswith(text)
    assert cart.value_text.get_text() == str(value)
    assert cart.gauge.get_height() == pytest.approx(1.4 * value / 100)


def test_pole_is_drawn_at_its_angle():
    cart = animation.CartPanel(animation.create_axes(), main.env, "Value")
    cart.update(animation.Frame(np.array([1.5, 0, np.pi / 6, 0]), ""), (0, 1), False)
    np.testing.assert_allclose(cart.pole.get_xydata(), [[1.5, 0], [2, 0.75**0.5]])
    assert cart.body.get_center()[0] == pytest.approx(1.5)


def make_recording_dashboard(n_episodes):
    main.env.reset()
    return animation.Dashboard(
        main.env, stub_actor, stub_critic, n_episodes, lambda: 0, recording=True
    )


def test_recording_length_is_independent_of_episode_count():
    image_counts = []
    for n_episodes in 40, 3000:
        dashboard = make_recording_dashboard(n_episodes)
        dashboard.recorder.render_clip = list
        for episode in range(1, n_episodes + 1):
            dashboard.on_action(np.zeros(4), 0, 1.0)
            dashboard.on_episode_end([1.0] * episode, False)
        image_counts.append(len(dashboard.recorder.images))
    assert image_counts[0] == image_counts[1] > 1


@pytest.mark.parametrize(
    "output, expected",
    [(np.float32(2), 2), ({"loss": 4.0, "td_error": 2.0}, 2), ((4.0, 2.0), None)],
)
def test_dashboard_shows_no_other_output_as_the_td_error(output, expected):
    dashboard = make_recording_dashboard(1)
    dashboard.on_action(np.zeros(4), 0, 1.0)
    dashboard.on_update(output)
    assert dashboard.frames[-1].td_error == expected


def test_gamma_argument_gives_the_same_recording_as_the_flag(monkeypatch):
    monkeypatch.setattr(animation.GifRecorder, "STRIDE", 50)
    flags = "--episodes 1 --no-save --record"
    run_script(MAIN, f"{flags} flag.gif --gamma 0.9")
    run_script(MAIN, f"{flags} argument.gif", {GAMMA_ARGUMENT: "0.9, print_=True"})
    assert Path("argument.gif").read_bytes() == Path("flag.gif").read_bytes()


def assert_saved_run_matches_a_run_with_no_dashboard():
    *expected_networks, expected_rewards = main.train_policy_value_networks(
        main.env, *main.new_networks(0), main.updater, 3, 0.9, seed=0
    )
    *networks, rewards = main.load_run()
    assert rewards == expected_rewards
    for network, expected in zip(networks, expected_networks, strict=True):
        assert_same_weights(network, expected)


def test_recording_changes_no_result(monkeypatch):
    monkeypatch.setattr(animation.GifRecorder, "STRIDE", 12)
    assert run_script(MAIN, f"{SHORT_RUN} --record run.gif").error is None
    with Image.open("run.gif") as gif:
        assert gif.n_frames > 20
        assert os.path.getsize("run.gif") < 7000 * gif.n_frames  # Only differences
    assert_saved_run_matches_a_run_with_no_dashboard()


@pytest.fixture
def display():
    """The environment variables that select a new virtual display."""
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        pytest.skip("a real window needs Xvfb and xdotool")
    pytest.importorskip("tkinter", reason="a real window needs Tk")
    command = ["Xvfb", "-displayfd", "1", "-screen", "0", "1400x900x24"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield {"DISPLAY": f":{server.stdout.readline().strip()}"}
        server.terminate()


def run_xdotool(display, arguments):
    options = {"env": os.environ | display, "timeout": 60, "text": True}
    return subprocess.check_output(["xdotool", *arguments.split()], **options)


def assert_ctrl_c_exits_cleanly(process):
    time.sleep(0.5)
    assert process.poll() is None
    process.send_signal(signal.SIGINT)
    assert wait_for_exit(process)[1] == "" and process.returncode == 0


def test_closing_a_real_window_finishes_training_and_shows_plots(start_python, display):
    process = start_python(ROOT / MAIN, "--visualize", *SHORT_RUN.split(), **display)
    wait_for_line(process, "Episode 1/")
    focus = "search --name Cart-pole windowfocus --sync mousemove 300 300"
    run_xdotool(display, f"{focus} key --window 0 space b n Q")
    wait_for_line(process, "Saved figures")
    assert run_xdotool(display, "search --sync --onlyvisible --name Figure.3")
    assert_ctrl_c_exits_cleanly(process)
    assert_saved_run_matches_a_run_with_no_dashboard()


DEMO_SCRIPT = """
import gymnasium as gym, animation

env = gym.make("CartPole-v1")
dashboard = animation.Dashboard(env, lambda s: s[:, 2:], abs, 1, lambda: 0.9, True)
dashboard.start_demo([1.0])
print("Started")
dashboard.show_figures([])
"""


def test_ctrl_c_closes_a_real_window_cleanly(start_python, display):
    process = start_python("-c", DEMO_SCRIPT, **display)
    wait_for_line(process, "Started")
    assert run_xdotool(display, "search --sync --onlyvisible --name Cart-pole")
    assert_ctrl_c_exits_cleanly(process)


ASSIGN_AND_PAUSE_SCRIPT = """
import matplotlib.pyplot as plt, numpy as np, animation

def make_constant(*outputs):
    return lambda states: np.tile(outputs, (len(states), 1))

bars = animation.Angle_policy_animation(make_constant(0.5, 0.5)).animate()
curve = animation.Angle_value_animation(make_constant(0.5)).animate()
for level in 0.2, 0.8:
    bars.policy_network = make_constant(level, 1 - level)
    curve.value_network = make_constant(level)
    for name, sweep in ("policy", bars), ("value", curve):
        plt.figure(sweep._fig.number)
        plt.pause(0.2)
        np.save(f"{name} {level}.npy", sweep._fig.canvas.buffer_rgba())
"""


def load_screenshot(name):
    return np.asarray(Image.fromarray(np.load(name)).resize((800, 500)))


def test_lectures_assign_and_pause_redraws_a_real_window(start_python, display):
    process = start_python("-c", ASSIGN_AND_PAUSE_SCRIPT, **display)
    assert wait_for_exit(process) == ("", "")
    bars = animation.Angle_policy_animation(stub_actor).ax  # Only for its transform
    curve = animation.Angle_value_animation(lambda states: 0 * states).ax
    for level in 0.2, 0.8:
        pixels = load_screenshot(f"policy {level}.npy")
        assert is_drawn(pixels, bars, (0, level - 0.02), animation.BLUE)
        assert is_drawn(pixels, bars, (0, level + 0.02), animation.ORANGE)
        pixels = load_screenshot(f"value {level}.npy")
        assert is_drawn(pixels, curve, (0, level), "black")
        assert not is_drawn(pixels, curve, (0, 1 - level), "black")
