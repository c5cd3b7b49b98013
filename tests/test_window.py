"""What the window shows at a given time, under a fake clock."""

import re
from unittest.mock import Mock

import keras
import matplotlib.pyplot as plt
import numpy as np
import pytest
from conftest import (
    ENV,
    MAIN,
    OBSERVATION_NOISE,
    Q_LEARNING,
    SCORES,
    SEED_0_REWARDS,
    TRAINING,
    assert_same_weights,
    make_callback,
    make_cart_pole,
    run_script,
)
from matplotlib.backend_bases import KeyEvent, ResizeEvent
from matplotlib.backends.backend_agg import FigureCanvasAgg
from reference import (
    get_bar_extents,
    is_drawn,
    predict_probabilities,
    predict_value,
    stub_actor,
    stub_critic,
)

import animation
import main
import q_learning
from animation import BLUE, ORANGE

FRAME_SECONDS = 0.04  # Long enough for one frame to be drawn


class FakeClock:
    """Time passes only in `sleep`. A scenario is a generator that yields its delays."""

    def __init__(self):
        self.now = 1000
        self.scenario = None

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        assert self.now < 1100, "the window never stops waiting"
        if self.scenario and self.now >= self.deadline:
            self.deadline = self.now + next(self.scenario)

    def run_scenario(self, scenario, program):
        """Run the program until the scenario ends."""
        self.scenario = scenario
        self.deadline = self.now + next(scenario)
        with pytest.raises(StopIteration):
            program()
        self.scenario = None


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Let a Window be created without a display."""
    monkeypatch.setattr(animation, "can_open_window", lambda: True)
    monkeypatch.setattr(animation, "redraw_window", lambda figure: None)
    monkeypatch.setattr(animation, "time", FakeClock())
    return animation.time


def make_stub_dashboard(env=main.env, policy=stub_actor):
    return animation.Dashboard(env, policy, stub_critic, 1, lambda: 0.9, window=True)


def press_keys(dashboard, *keys):
    canvas = dashboard.window.figure.canvas
    for key in keys:
        event = KeyEvent("key_press_event", canvas, key)
        canvas.callbacks.process("key_press_event", event)


def get_text(dashboard):
    """Return all the text in the cart's panel."""
    return "\n".join(text.get_text() for text in dashboard.window.panels.cart.ax.texts)


def get_numbers(dashboard, prefix):
    line = re.search(f"{prefix}.*", get_text(dashboard))[0]
    return [float(number) for number in re.findall(r"[-+]?\d+\.?\d*", line)]


def get_pixels(dashboard):
    return np.array(dashboard.window.figure.canvas.buffer_rgba())


def make_training(recording=False):
    """Return a dashboard, its networks, and a function that trains them on seed 0."""
    networks = main.new_networks(0)
    dashboard = main.create_dashboard(main.env, *networks, 3, recording=recording)

    def train(*callbacks, gamma=None):
        options = {"gamma": gamma, "seed": 0, "callbacks": [dashboard, *callbacks]}
        main.train_policy_value_networks(
            main.env, *networks, main.updater, 3, **options
        )

    return dashboard, networks, train


def run_demo(clock, dashboard, scenario):
    dashboard.start_demo([1.0])
    clock.run_scenario(scenario, lambda: dashboard.show_figures([]))


def test_early_episodes_are_replayed_in_real_time(clock):
    dashboard, _, train = make_training()
    panels = dashboard.window.panels

    def scenario():
        yield 0.2
        assert get_numbers(dashboard, "Replay") == pytest.approx([1, 10], abs=1)
        assert not re.search("Target|probability", get_text(dashboard))
        yield 0.8
        assert "Terminal after 15 steps" in get_text(dashboard)
        assert abs(panels.cart.pole.get_ydata()[1]) < 0.2  # The pole is horizontal.
        assert panels.heading.get_text() == "Episode 1 of 3"
        yield 0.3  # The 15 steps and the simulated fall take 1.1 s.
        assert get_numbers(dashboard, "Replay") == pytest.approx([2, 10], abs=2)

    clock.run_scenario(scenario(), train)


def test_b_and_n_step_through_a_termination(clock):
    dashboard, _, train = make_training()

    def scenario():
        yield 0.6
        press_keys(dashboard, " ")
        for keys, caption in [
            ("x", "Terminal after 15"),
            ("b", "episode 1, step 15"),
            ("B", "episode 1, step 14"),
            ("n", "episode 1, step 15"),
            ("N", "Terminal after 15"),
            ("n", "episode 2, step 1\n"),
            ("b", "Terminal after 15"),
            ("b", "episode 1, step 15"),
            (20 * "b", "episode 1, step 1\n"),
            (17 * "n", "episode 2, step 2\n"),
            (4 * "b", "episode 1, step 14"),
        ]:
            press_keys(dashboard, *keys)
            yield 2 * FRAME_SECONDS
            assert caption in get_text(dashboard)
        assert dashboard.training.rewards == SEED_0_REWARDS[:2]  # Training is paused.
        press_keys(dashboard, " ")
        yield 0.5
        assert "Terminal after 15" in get_text(dashboard)
        yield 0.45
        assert get_numbers(dashboard, "Replay") == pytest.approx([2, 8], abs=3)

    clock.run_scenario(scenario(), train)


def test_pause_shows_each_steps_values_before_its_update(clock):
    dashboard, networks, train = make_training()
    panels = dashboard.window.panels
    steps = []

    def log_step(state, action, probability):
        steps.append((state, action, *[network.get_weights() for network in networks]))

    def scenario():
        yield 0.1
        press_keys(dashboard, *10 * "b")
        yield 0
        assert {action for _, action, _, _ in steps} == {0, 1}
        for i, (state, action, policy, value) in enumerate(steps):
            estimate = predict_value(value, state)
            target = 1
            if i + 1 < SEED_0_REWARDS[0]:
                target += 0.99 * predict_value(value, steps[i + 1][0])
            shown = get_numbers(dashboard, "Target") + get_numbers(dashboard, "δ")
            assert shown == pytest.approx(
                [target, estimate, target - estimate], abs=0.011
            )
            assert get_numbers(dashboard, "Cart:") == pytest.approx(state, abs=0.0051)
            probability = predict_probabilities(policy, state)[action]
            shown = get_numbers(dashboard, ["Push left", "Push right"][action])
            assert shown == pytest.approx([probability], abs=0.0006)
            pixels = get_pixels(dashboard)
            arrow = (state[0] + [-0.6, 0.6][action], -0.1)
            assert is_drawn(pixels, panels.cart.ax, arrow, [BLUE, ORANGE][action])
            for ax, y in (panels.policy.ax, 0.8), (panels.value.ax, 10):
                assert is_drawn(pixels, ax, (state[2], y), "black")
                assert not is_drawn(pixels, ax, (state[2] + 0.02, y), "black")
            press_keys(dashboard, "n")
            yield 0
        assert "Terminal" in get_text(dashboard)
        assert get_numbers(dashboard, "Target")[0] == 1

    clock.run_scenario(scenario(), lambda: train(make_callback(on_action=log_step)))


@pytest.mark.parametrize(
    "state, cause",
    [([2.5, 0, 0, 0], ": cart off"), ([0, 0, -0.3, 0], ": pole fell"), ([0] * 4, "\n")],
)
def test_caption_names_the_cause_of_termination(clock, state, cause):
    env = make_cart_pole()
    dashboard = make_stub_dashboard(env)
    env.reset()
    dashboard.on_action(np.zeros(4), 0, 1.0)
    env.unwrapped.state = np.array(state, float)

    def scenario():
        yield 0.1
        assert f"Terminal after 1 steps{cause}" in get_text(dashboard)

    clock.run_scenario(scenario(), lambda: dashboard.on_episode_end([1.0], True))


def test_plots_show_the_final_networks_and_gamma(monkeypatch):
    monkeypatch.setattr(animation.Dashboard, "SLOW_EPISODES", 0)
    monkeypatch.setattr(animation.GifRecorder, "STRIDE", 100)
    dashboard, (policy, value), train = make_training(recording=True)
    history = main.History()
    train(history, gamma=0.9)
    dashboard.flush()
    returns = animation.estimate_returns(main.env, main.compiled(policy), 0.9)
    assert returns.std() > 0
    states = np.outer(np.radians(np.linspace(-24, 24, 101)), [0, 0, 1, 0])
    for panels in dashboard.window.panels, dashboard.recorder.panels:
        assert list(panels.curve.points.get_ydata()) == history.rewards
        assert panels.curve.mean.get_ydata()[-1] == pytest.approx(
            np.mean(history.rewards)
        )
        assert panels.value.ax.get_title().endswith("γ = 0.9")
        assert panels.value.ax.get_ylim()[1] < 50
        curve = panels.value.line.get_ydata()
        np.testing.assert_allclose(curve, value(states)[:, 0], atol=1e-4)
        lefts = get_bar_extents(panels.policy.left)[:, 1]
        np.testing.assert_allclose(lefts, policy(states)[:, 0], 1e-5)
        np.testing.assert_array_equal(panels.value.points.get_ydata(), returns)


def test_lectures_plot_argument_shows_the_last_episode(monkeypatch):
    monkeypatch.setattr(animation.Dashboard, "SLOW_EPISODES", 0)
    stop = make_callback(on_episode_end=lambda rewards, _: len(rewards) == 2)
    main.train_policy_value_networks(
        main.env, *main.new_networks(0), main.updater, 9, plot=True, callbacks=[stop]
    )
    assert "Episode 2 of 9" in [text.get_text() for text in plt.gcf().texts]


@pytest.mark.parametrize("supports_blit", [True, False])
def test_paused_frame_is_static_and_q_closes(clock, monkeypatch, supports_blit):
    monkeypatch.setattr(FigureCanvasAgg, "supports_blit", supports_blit)
    if not supports_blit:
        monkeypatch.setattr(FigureCanvasAgg, "restore_region", None)
    dashboard = make_stub_dashboard()
    dashboard.estimate_returns(main.env, stub_actor, 0.9)
    screenshots = []

    def scenario():
        yield 0.05
        for key in "nnxb":  # The first N only pauses.
            press_keys(dashboard, key)
            yield FRAME_SECONDS
            screenshots.append(get_pixels(dashboard).tobytes())
        press_keys(dashboard, "Q")

    run_demo(clock, dashboard, scenario())
    assert screenshots[0] == screenshots[3] != screenshots[1] == screenshots[2]
    dashboard.window.wait(np.inf)
    assert not plt.get_fignums()


@pytest.mark.parametrize("key, direction", [("left", -1), ("right", 1)])
def test_impulse_is_drawn_and_applied(clock, key, direction):
    dashboard = make_stub_dashboard()
    cart = dashboard.window.panels.cart
    arrow = cart.impulse_arrow

    def scenario():
        yield 0.1
        press_keys(dashboard, " ")
        yield 0
        step = get_numbers(dashboard, "Trained")
        assert not arrow.get_visible()
        press_keys(dashboard, "b", "b", key)  # An impulse returns to the newest frame.
        yield 0
        assert arrow.get_visible() and get_numbers(dashboard, "Trained") == step
        offsets = arrow.get_xy()[:, 0] - cart.pole.get_xdata()[1]
        assert (np.sign(offsets) == -direction).all()  # It comes from the other side.
        press_keys(dashboard, "n")
        yield 0
        velocity = get_numbers(dashboard, "Cart:")[3]
        press_keys(dashboard, "n")
        yield 0
        change = get_numbers(dashboard, "Cart:")[3] - velocity
        assert change * direction > 0.2  # An action changes it by 0.3 rad/s.
        press_keys(dashboard, " ")
        yield 0.1
        assert f"Impulse to the {key}" in get_text(dashboard)
        yield 0.6
        assert "Trained" in get_text(dashboard) and not arrow.get_visible()
        press_keys(dashboard, *8 * [key])
        yield 0.4
        assert "pole fell" in get_text(dashboard)
        assert np.diff(cart.pole.get_xdata())[0] * direction > 0.8

    run_demo(clock, dashboard, scenario())


def test_demo_shows_its_own_td_error_and_probability(clock):
    dashboard = make_stub_dashboard(policy=lambda s: np.tile([0.3, 0.7], (len(s), 1)))

    def scenario():
        press_keys(dashboard, " ", "n")
        yield 0
        assert get_numbers(dashboard, "Target") == pytest.approx([91, 100], abs=0.02)
        assert get_numbers(dashboard, "δ") == pytest.approx([-9], abs=0.02)
        assert get_numbers(dashboard, "Push right") == [0.7]

    run_demo(clock, dashboard, scenario())


def test_pause_estimates_returns_and_training_clears_them(clock):
    dashboard = make_stub_dashboard()
    main.env.reset()
    points = dashboard.window.panels.value.points

    def scenario():
        yield 0.5
        assert len(points.get_ydata()) == 21

    press_keys(dashboard, " ")
    clock.run_scenario(scenario(), lambda: dashboard.on_action(np.zeros(4), 0, 1.0))
    press_keys(dashboard, " ")
    dashboard.on_action(np.zeros(4), 0, 1.0)
    dashboard.flush()
    assert len(points.get_ydata()) == 0


@pytest.mark.parametrize("frame_seconds", [0.002, 0.02, 1])
def test_slow_drawing_drops_frames(clock, monkeypatch, frame_seconds):
    """A training step takes a millisecond here, so training takes 1.5 s in all."""
    dashboard = make_stub_dashboard()
    main.env.reset()
    blit = Mock(side_effect=lambda: clock.sleep(frame_seconds))
    monkeypatch.setattr(dashboard.window.figure.canvas, "blit", blit)
    for _ in range(1500):
        dashboard.on_action(np.zeros(4), 0, 1.0)
        clock.sleep(0.001)
    assert clock.now - 1000 < 1.5 * 1.5 + frame_seconds
    assert blit.call_count >= min(45, 0.5 / frame_seconds)


@pytest.mark.parametrize("script, rollout_count", [(MAIN, 1), (Q_LEARNING, 0)])
def test_reloaded_demo_handles_keys_before_any_rollout(
    clock, saved_files, monkeypatch, script, rollout_count
):
    estimate = Mock(side_effect=animation.estimate_returns)
    monkeypatch.setattr(animation, "estimate_returns", estimate)
    run = run_script(script, "--no-retrain --visualize --no-save", through=TRAINING)
    dashboard = run.dashboard
    full_screen = Mock()
    monkeypatch.setattr(dashboard.window.manager, "full_screen_toggle", full_screen)
    press_keys(dashboard, " ", *"nnnb", "right", "b", "f")
    dashboard.flush()
    assert get_numbers(dashboard, "Trained") == [2]
    assert len(get_numbers(dashboard, "Cart:")) == 4
    text = get_text(dashboard)
    assert ("probability" in text) == ("δ" in text) == (script == MAIN)
    assert full_screen.call_count == 1 and not estimate.called

    monkeypatch.setattr(clock, "sleep", lambda seconds: press_keys(dashboard, "q"))
    run.run_cells(*run.cells[run.find_cell(TRAINING) + 1 :])
    assert estimate.call_count == rollout_count and not plt.get_fignums()


def test_q_learning_sweeps_show_the_greedy_action_and_max_q(monkeypatch):
    network = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
    network.set_weights([np.outer([0, 0, 100, 0], [-1, 1]), np.array([50, 50])])
    monkeypatch.setattr(q_learning, "visualize", True)
    dashboard = q_learning.create_dashboard(network, 1)
    dashboard.flush()
    panels, pixels = dashboard.window.panels, get_pixels(dashboard)
    assert panels.policy.ax.get_title() == "Greedy action"
    for angle, color in (np.radians(-6.24), BLUE), (np.radians(6.24), ORANGE):
        assert is_drawn(pixels, panels.policy.ax, (angle, 0.5), color)
        assert is_drawn(
            pixels, panels.value.ax, (angle, 50 + 100 * abs(angle)), "black"
        )


CURRICULUM = """
class Curriculum(gym.Wrapper):
    reset_count = 0

    def reset(self, **options):
        self.reset_count += 1
        self.unwrapped.gravity = 5 + self.reset_count
        return self.env.reset(**options)

env = Curriculum(env)
"""


def test_window_changes_no_result(monkeypatch):
    monkeypatch.setattr(animation.Dashboard, "SLOW_EPISODES", 0)
    edits = {ENV: rf"\g<0>\n{OBSERVATION_NOISE}\n{CURRICULUM}"}
    flags = "--episodes 2 --no-save"
    expected = run_script(MAIN, flags, edits, SCORES)
    expected_sample = np.random.random()
    run = run_script(MAIN, f"{flags} --visualize", edits, SCORES)
    run.dashboard.estimate_returns(run.env, run.dashboard.training.policy, 0.5)
    assert run.dashboard.window and np.random.random() == expected_sample
    assert run.output == expected.output
    assert_same_weights(run.value_network, expected.value_network)


def test_resize_scales_the_figure_reversibly():
    window = make_stub_dashboard().window
    canvas = window.figure.canvas
    images, heights = [], []
    for size in (1280, 720), (320, 180), (1920, 1080), (1280, 720):
        window.figure.set_size_inches(np.divide(size, window.figure.dpi))
        canvas.callbacks.process("resize_event", ResizeEvent("resize_event", canvas))
        canvas.draw()
        assert canvas.get_width_height() == size
        images.append(np.array(canvas.buffer_rgba(), dtype=float))
        heights.append(window.panels.curve.ax.title.get_window_extent().height)
    assert heights[2] == pytest.approx(1.5 * heights[0], rel=0.1)
    assert np.abs(images[0] - images[3]).mean() < 1
