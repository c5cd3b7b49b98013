"""Each printed number and each saved plot, against an independent calculation.

Plots are read back from their files. A figure supplies only the transform.
"""

import re
import shutil
from contextlib import chdir
from functools import partial

import gymnasium as gym
import keras
import matplotlib.pyplot as plt
import numpy as np
import pytest
import reference
from conftest import MAIN, Q_LEARNING, ROOT, make_callback, run_script
from PIL import Image
from reference import (
    is_drawn,
    make_greedy_policy,
    make_linear_actor,
    predict_probabilities,
    predict_value,
    run_episode,
)

import main
from animation import BLUE, GREEN, GREY, ORANGE, SKY

SEED, GAMMA, EPISODES = 2, 0.95, 22  # Not the defaults, which could hide a bug
ANGLES = np.radians(np.linspace(-24, 24, 101))[27:75:4]  # Nonterminal


def run_in_new_directory(factory, *arguments, prepare=lambda: None):
    directory = factory.mktemp("run")
    with chdir(directory):
        prepare()
        run = run_script(*arguments)
    assert run.error is None
    run.directory = directory
    return run


def parse_numbers(run, prefix):
    """Return the numbers on each output line that starts with prefix."""
    suffixes = re.findall(rf"(?m)^ *{prefix}(.*)", run.output)
    return [list(map(float, re.findall(r"-?\d+\.?\d*", rest))) for rest in suffixes]


def load_image(run, name):
    with Image.open(run.directory / name) as image:
        return np.asarray(image)


def get_labels(ax):
    legend = ax.get_legend().get_texts() if ax.get_legend() else []
    return [ax.get_xlabel(), ax.get_ylabel(), *[text.get_text() for text in legend]]


def run_episodes(policy, seed, n):
    env = gym.make("CartPole-v1")
    env.reset(seed=seed)
    return np.array([run_episode(env, policy) for _ in range(n)])


def make_angle_state(angle):
    return np.array([0, 0, angle, 0])


@pytest.mark.xdist_group("main")
class TestMain:
    @pytest.fixture(scope="class")
    @staticmethod
    def run(tmp_path_factory):
        flags = f"--seed {SEED} --gamma {GAMMA} --episodes {EPISODES}"
        run = run_in_new_directory(tmp_path_factory, MAIN, flags)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(main, "gamma", GAMMA)
            run.initial_weights = [
                network.get_weights() for network in main.new_networks(SEED)
            ]
        run.initial_weights[1] = reference.with_initial_value(
            run.initial_weights[1], GAMMA
        )
        run.policy, run.value, run.expected_rewards = reference.train_networks(
            gym.make("CartPole-v1"), *run.initial_weights, GAMMA, SEED, EPISODES
        )
        return run

    def get_random_transitions(self):
        env = gym.make("CartPole-v1")
        state, _ = env.reset(seed=SEED)
        env.action_space.seed(SEED)
        steps, terminated = [], False
        while len(steps) < 20 and not terminated:
            action = env.action_space.sample()
            state_next, reward, terminated, _, _ = env.step(action)
            steps.append((state, action, state_next, reward, terminated))
            state = state_next
        return steps

    def test_spaces_and_weight_counts(self, run):
        assert parse_numbers(run, "Action space") == [[2]]
        assert parse_numbers(run, "Observation space")[0][:2] == pytest.approx(
            [-4.8, -0.41888], abs=1e-4
        )
        assert parse_numbers(run, "Weights in the actor") == [[5 * 32 + 33 * 2]]
        assert parse_numbers(run, "Weights in the critic") == [[5 * 32 + 33]]

    def test_random_step_lines(self, run):
        steps = [
            [i, *step[2], 1] for i, step in enumerate(self.get_random_transitions())
        ]
        np.testing.assert_allclose(parse_numbers(run, "Step"), steps, atol=6e-4)

    def test_demonstration_update(self, run):
        step = state, action, _, _, terminated = self.get_random_transitions()[-1]
        delta, _, _ = reference.compute_gradients(*run.initial_weights, step, GAMMA)
        optimizers = reference.make_optimizers()
        policy, value = reference.apply_update(
            *run.initial_weights, step, GAMMA, optimizers
        )
        assert f"(terminated={terminated})" in run.output
        assert parse_numbers(run, "TD error") == [pytest.approx([delta], abs=0.006)]
        expected = [0.5, predict_probabilities(policy, state)[action]]
        assert parse_numbers(run, "Probability") == [pytest.approx(expected, abs=6e-5)]
        expected = [
            predict_value(run.initial_weights[1], state),
            predict_value(value, state),
        ]
        assert parse_numbers(run, "Value of") == [pytest.approx(expected, abs=0.006)]

    def test_episode_lines(self, run):
        expected = [[i + 1, EPISODES, n, n] for i, n in enumerate(run.expected_rewards)]
        assert parse_numbers(run, "Episode") == expected
        printed = re.findall("Reward sum.*", run.output)
        assert [line.count("=") for line in printed] == [
            x // 15 for x in run.expected_rewards
        ]

    def test_saved_weights_and_rewards(self, run):
        assert np.load(run.directory / "rewards.npy").tolist() == run.expected_rewards
        for name, weights in ("policy", run.policy), ("value", run.value):
            saved = keras.models.load_model(run.directory / f"{name}_network.keras")
            for a, b in zip(saved.get_weights(), weights, strict=True):
                np.testing.assert_allclose(a, b, atol=2e-3)

    @pytest.fixture(scope="class")
    @staticmethod
    def reloaded(run, tmp_path_factory):
        """The same run, with a poor and deterministic actor"""

        def prepare():
            shutil.copytree(run.directory, ".", dirs_exist_ok=True)
            make_linear_actor([0, 0, 1e9, 0], 5e7).save("policy_network.keras")

        flags = f"--no-retrain --seed {SEED}"
        return run_in_new_directory(tmp_path_factory, MAIN, flags, prepare=prepare)

    def select_poor_action(self, state):
        return int(state[2] > -0.05)

    def test_evaluate_prints_mean_and_sd(self, run, reloaded):
        actions = gym.spaces.Discrete(2, seed=SEED)
        for source, name, policy in [
            (run, "Greedy policy", make_greedy_policy(run.policy_network)),
            (run, "Random pushing", lambda state: actions.sample()),
            (reloaded, "Greedy policy", self.select_poor_action),
        ]:
            totals = run_episodes(policy, SEED, 10)
            expected = [totals.mean(), totals.std(), 10, totals.mean()]
            assert parse_numbers(source, name) == [pytest.approx(expected, abs=0.051)]
        assert totals.std() > 1

    def test_rewards_plot(self, run):
        pixels = load_image(run, "figures/rewards.png")
        (ax,) = run.plots["rewards"].axes
        for episode, total in enumerate(run.expected_rewards, 1):
            mean = np.mean(run.expected_rewards[:episode][-20:])
            assert is_drawn(pixels, ax, (episode, total), SKY, BLUE, GREY)
            assert is_drawn(pixels, ax, (episode, mean), BLUE)
        assert any(is_drawn(pixels, ax, (x, 475), GREY) for x in np.linspace(1, 2, 9))
        assert get_labels(ax) == [
            "Episode",
            "Episode return",
            "Episode",
            "Mean of 20",
            "Threshold: 475",
        ]

    def test_policy_plot(self, run):
        pixels = load_image(run, "figures/policy.png")
        (ax,) = run.plots["policy"].axes
        lefts = [
            predict_probabilities(run.policy, make_angle_state(angle))[0]
            for angle in ANGLES
        ]
        for angle, left in zip(ANGLES, lefts, strict=True):
            assert left < 0.02 or is_drawn(pixels, ax, (angle, left - 0.01), BLUE)
            assert left > 0.98 or is_drawn(pixels, ax, (angle, left + 0.01), ORANGE)
        assert np.ptp(lefts) > 0.1
        assert get_labels(ax)[1:] == [
            "Probability",
            "Push left",
            "Push right",
            "Terminal",
        ]

    def test_value_plot(self, run):
        pixels = load_image(run, "figures/value.png")
        (ax,) = run.plots["value"].axes
        for angle in [-0.4, -0.3, *ANGLES, 0.3, 0.4]:
            value = predict_value(run.value, make_angle_state(angle))
            shaded_black = "#939393"
            assert is_drawn(pixels, ax, (angle, value), "black", GREEN, shaded_black)
        for angle in -0.215, -0.203, 0.203, 0.215:  # The terminal angle is 0.209.
            assert is_drawn(pixels, ax, (angle, 1), "white") == (abs(angle) < 0.209)
        assert "±0.209" in ax.get_xlabel() and "Monte Carlo return" in get_labels(ax)
        assert ax.get_title().endswith(f"γ = {GAMMA}")

    def test_monte_carlo_returns_in_value_plot(self, reloaded):
        pixels = load_image(reloaded, "figures/value.png")
        (ax,) = reloaded.plots["value"].axes
        env = gym.make("CartPole-v1")
        for angle in np.linspace(-0.95, 0.95, 21) * np.radians(12):
            total = run_episode(env, self.select_poor_action, GAMMA, angle=angle)
            assert is_drawn(pixels, ax, (angle, total), GREEN)
            assert not is_drawn(pixels, ax, (angle, total + 0.6), GREEN)


PAPER = {  # Table 1: mean, SD and episodes completed
    0: [8.36, 0.728, 0],
    50: [8.45, 0.739, 0],
    100: [35.05, 13.067, 0],
    150: [54.12, 14.7, 0],
    200: [24.11, 3.72, 0],
    250: [152.62, 7.56, 0],
    300: [234.57, 15.5, 0],
    400: [217.02, 13.92, 0],
    450: [230.39, 31.5, 1],
    500: [1246.71, 772, 5],
    600: [3000, 0, 100],
}


def parse_table(run):
    rows = re.findall(r"(?m)^ +\d.*", run.output)
    return [list(map(float, row.split())) for row in rows]


@pytest.mark.xdist_group("q")
class TestQLearning:
    MAX_STEPS = 30

    @pytest.fixture(scope="class")
    @staticmethod
    def run(tmp_path_factory):
        edits = {
            "test_every = 50": "test_every = 5",
            "test_steps = 3000": f"test_steps = {TestQLearning.MAX_STEPS}",
        }
        lengths = [0]

        def count_step(loss):
            lengths[-1] += 1

        logger = make_callback(
            on_update=count_step, on_episode_end=lambda *_: lengths.append(0)
        )
        flags = f"--seed {SEED} --episodes 12"
        run = run_in_new_directory(
            tmp_path_factory, Q_LEARNING, flags, edits, None, logger
        )
        run.lengths = lengths[:-1]
        return run

    def summarize_episodes(self, policies, seed):
        env = gym.make("CartPole-v1")
        seeds = np.random.SeedSequence(seed).generate_state(100).tolist()
        steps = [
            run_episode(env, policy, seed=n, max_steps=self.MAX_STEPS)
            for policy, n in zip(policies, seeds, strict=True)
        ]
        return [np.mean(steps), np.std(steps), steps.count(self.MAX_STEPS)]

    def score_network(self, file, seed):
        policy = make_greedy_policy(
            keras.models.load_model(file), np.array([5, 3, 0.1, 1])
        )
        return self.summarize_episodes(100 * [policy], seed)

    def test_weight_count_and_episode_lines(self, run):
        assert parse_numbers(run, "Weights") == [[5 * 64 + 65 * 64 + 65 * 2]]
        steps = run.lengths
        assert parse_numbers(run, "Episode") == [
            [i + 1, 12, n, n] for i, n in enumerate(steps)
        ]
        assert np.load(run.directory / "q_rewards.npy").tolist() == steps

    def test_table_and_best_network(self, run):
        expected = [
            [
                games,
                *self.score_network(
                    run.directory / f"q_checkpoints/games_{games:03}.keras", SEED
                ),
            ]
            for games in (0, 5, 10, 12)
        ]
        saved = np.loadtxt(
            run.directory / "q_learning_table.csv", delimiter=",", skiprows=1
        )
        np.testing.assert_allclose(saved, expected, atol=0.006)
        np.testing.assert_allclose(
            [row[:4] for row in parse_table(run)], expected, atol=0.006
        )
        best = max(reversed(expected), key=lambda row: row[1])
        assert parse_numbers(run, "The best network") == [best[:1]]
        expected = self.score_network(run.directory / "q_network.keras", SEED + 1)
        assert parse_numbers(run, "Best network") == [
            pytest.approx(expected, abs=0.006)
        ]

    def test_best_network_is_scored_on_held_out_seeds(self):
        shutil.copytree(ROOT / "tests/format2", ".", dirs_exist_ok=True)
        run = run_script(Q_LEARNING, "--no-retrain --no-save")
        expected = self.score_network("q_network.keras", 1)
        assert parse_numbers(run, "Best network") == [
            pytest.approx(expected, abs=0.006)
        ]
        assert expected != self.score_network("q_network.keras", 0)

    def test_random_policy_score(self, run):
        actions = np.random.default_rng(SEED).integers(2, size=(self.MAX_STEPS, 100))
        policies = [partial(next, iter(row)) for row in actions.T]
        expected = self.summarize_episodes(policies, SEED + 1)
        assert parse_numbers(run, "Random pushing") == [
            pytest.approx(expected, abs=0.006)
        ]

    def test_papers_columns_and_plot(self, saved_files, tmp_path):
        rows = [[games, 2800 - 3 * games, 150, 7] for games in range(0, 601, 50)]
        header = "games,mean,sd,completed"
        np.savetxt("q_learning_table.csv", rows, "%d", ",", header=header, comments="")
        run = run_script(Q_LEARNING, "--no-retrain")
        run.directory = tmp_path
        expected = [row + PAPER.get(row[0], []) for row in rows]
        assert parse_table(run) == [pytest.approx(row, abs=0.006) for row in expected]
        pixels = load_image(run, "figures/q_learning.png")
        (ax,) = run.figure.axes
        for games, mean, _, _ in rows[1:9]:
            assert is_drawn(pixels, ax, (games, mean), BLUE)
            for sign in -1, 1:
                assert is_drawn(pixels, ax, (games, mean + sign * 120), "#BBE1F6")
                assert is_drawn(pixels, ax, (games, mean + sign * 180), "white")
        for games, (mean, _, _) in PAPER.items():
            assert is_drawn(pixels, ax, (games, mean), ORANGE)
        assert get_labels(ax)[2:] == ["This run", "± 1 SD", "The paper's Table 1"]


@pytest.mark.xdist_group("controller")
class TestController:
    """The actor has an offset, so that the two policies score differently."""

    GAINS = np.array([0.02, 0.05, 1, 0.3])
    OFFSET = 0.11

    @pytest.fixture(scope="class")
    @staticmethod
    def run(tmp_path_factory):
        actor = make_linear_actor(9 * TestController.GAINS, 9 * TestController.OFFSET)
        run = run_in_new_directory(
            tmp_path_factory,
            "figures/controller.py",
            "",
            {"recovery_seconds = 4": "recovery_seconds = 1"},
            prepare=lambda: actor.save("policy_network.keras"),
        )
        run.figure = plt.gcf()
        return run

    def select_actor_action(self, state):
        return int(state @ self.GAINS + self.OFFSET > 0)

    def select_linear_action(self, state):
        return int(state @ self.GAINS > 0)

    def simulate_trajectory(self, policy, state, steps):
        env = gym.make("CartPole-v1").unwrapped
        env.state = np.array(state, float)
        states, terminated = [env.state], False
        while len(states) <= steps and not terminated:
            state, _, terminated, _, _ = env.step(policy(env.state))
            states.append(state)
        return np.array(states)

    def test_printed_gains(self, run):
        assert parse_numbers(run, "Gains") == [self.GAINS.tolist()]
        # The LQR, from the equations of motion and an eigenproblem
        length = 0.5 * (4 / 3 - 0.1 / 1.1)
        A = np.eye(4) + 0.02 * np.diag([1, 0, 1], 1)
        A[[1, 3], 2] = 0.02 * 9.8 / length * np.array([-0.05 / 1.1, 1])
        B = 0.02 / 1.1 * np.array([0, 1 + 0.05 / 1.1 / length, 0, -1 / length])
        G, inverse_transpose = np.outer(B, B), np.linalg.inv(A).T
        roots, vectors = np.linalg.eig(
            np.block(
                [
                    [A + G @ inverse_transpose, -G @ inverse_transpose],
                    [-inverse_transpose, inverse_transpose],
                ]
            )
        )
        stable = vectors[:, np.abs(roots) < 1]
        K = B @ (stable[4:] @ np.linalg.inv(stable[:4])).real @ A
        assert parse_numbers(run, "LQR") == [pytest.approx(K / K[2], abs=6e-4)]

    def test_lengths_and_mean_distance(self, run):
        distances = []

        def log_and_act(state):
            distances.append(abs(state[0]))
            return self.select_actor_action(state)

        actor, linear = (
            run_episodes(log_and_act, 0, 20).mean(),
            run_episodes(self.select_linear_action, 0, 20).mean(),
        )
        assert parse_numbers(run, "Mean length") == [[20]] and linear > actor + 100
        assert parse_numbers(run, "Actor:") == [pytest.approx([actor], abs=0.051)]
        assert parse_numbers(run, "Linear policy:") == [
            pytest.approx([linear], abs=0.051)
        ]
        expected = pytest.approx([np.mean(distances)], abs=0.006)
        assert parse_numbers(run, "The actor keeps") == [expected]

    def test_agreement_percentage(self, run):
        band = self.OFFSET / self.GAINS[3] / 6  # Of angular velocities from -3 to 3
        expected = pytest.approx([100 * (1 - band)], abs=0.15)
        assert parse_numbers(run, "The two policies") == [expected]
        assert "rough approximation" in run.output and "bang-bang" not in run.output

    def test_phase_plane_plot(self, run):
        pixels = load_image(run, "figures/controller.png")
        ax = run.figure.axes[0]
        assert is_drawn(pixels, ax, (0.15, 2.8), "#F0C566")  # Translucent orange
        assert is_drawn(pixels, ax, (-0.15, -2.8), "#66AAD1")  # Blue
        assert is_drawn(pixels, ax, (-0.18, (0.18 - self.OFFSET) / 0.3), "white")
        for angle in -0.18, 0.18:
            assert is_drawn(pixels, ax, (angle, -angle / 0.3), GREEN)
        for state in self.simulate_trajectory(
            self.select_actor_action, [0, 0, 0, 1], 29
        ):
            assert is_drawn(pixels, ax, state[2:], "black")

        # Where the dashed line crosses angle 0, it bounds the recoveries.
        (dashed,) = ax.collections[-1].get_paths()
        crossings = [
            velocity for angle, velocity in dashed.vertices if abs(angle) < 1e-9
        ]
        assert len(set(crossings)) == 2
        for velocity in crossings:
            starts = [0, 0, 0, velocity - 1 / 16], [0, 0, 0, velocity + 1 / 16]
            assert (
                sum(
                    len(self.simulate_trajectory(self.select_actor_action, s, 50)) > 50
                    for s in starts
                )
                == 1
            )

    def test_impulse_response_plots(self, run):
        pixels = load_image(run, "figures/controller.png")
        _, cart, pole = run.figure.axes[:3]
        for line, policy, color in (
            (0, self.select_actor_action, "black"),
            (-1, self.select_linear_action, GREEN),
        ):
            trajectory = self.simulate_trajectory(policy, [0, 0, 0, 1], 500)
            for ax, column in (cart, 0), (pole, 2):
                drawn = ax.lines[line].get_xydata()
                expected = np.c_[np.arange(len(trajectory)) / 50, trajectory[:, column]]
                np.testing.assert_allclose(drawn, expected, atol=1e-5)
                assert is_drawn(pixels, ax, expected[-5], color)
        assert get_labels(cart)[1:] == [
            "Cart position (m)",
            "Actor (terminal at ×)",
            "Linear policy",
        ]
