"""controller.py finds the actor's and the LQR's gains, and claims what it measures."""

from pathlib import Path

import controller
import gymnasium as gym
import numpy as np
import pytest
from conftest import assert_refused, make_cart_pole, read_files, run_script
from homework import PositionPenalty
from reference import make_linear_actor, run_episode

import main

SCRIPT = "figures/controller.py"
SMALL_SIZES = {
    "n_episodes = 20": "n_episodes = 2",
    "recovery_seconds = 4": "recovery_seconds = 1",
    r"make_state_grid\((\w+), \d+, \d+\)": r"make_state_grid(\1, 10, 10)",
}
GAINS = np.array([0.05, 0.07, 1, 0.3])


def test_linear_actor_is_reported_as_a_pd_controller():
    Path("run").mkdir()
    make_linear_actor(40 * GAINS).save("run/policy_network.keras")
    run = run_script(SCRIPT, "--output-dir run", SMALL_SIZES)
    assert "bang-bang" in run.output and "drifts" in run.output
    assert Path("run/figures/controller.png").exists()


def test_gains_are_relative_to_the_true_state():
    sizes = np.float32([1, 2, 4, 3])
    env = gym.wrappers.TransformObservation(main.env, lambda s: s * sizes, None)
    gains = controller.compute_gains(make_linear_actor(GAINS), env)
    assert gains == pytest.approx(GAINS * sizes / sizes[2], rel=1e-3)


@pytest.mark.parametrize("gravity", [9.8, 30])
def test_lqr_gains_balance_the_pole(gravity):
    env = make_cart_pole()
    env.unwrapped.gravity = gravity
    gains = controller.compute_lqr_gains(env)
    lengths = [run_episode(env, lambda s: int(gains @ s > 0), seed=n) for n in range(5)]
    assert lengths == 5 * [500]
    is_default = gains == pytest.approx([0.030, 0.070, 1, 0.256], abs=0.001)
    assert is_default == (gravity == 9.8)


def test_find_recoveries():
    states = np.array([[[0, 0, 0, 0.5], [0, 0, 0.2, 3]]])
    recovered = controller.find_recoveries(make_linear_actor(GAINS), main.env, states)
    assert recovered.tolist() == [[True, False]]


def test_curved_switching_line_has_low_agreement():
    def curved_actor(states):
        right = states @ GAINS + 5 * states[:, 2] ** 2 > 0
        return np.c_[~right, right]

    states = controller.make_state_grid(main.env, 21, 21)
    right = curved_actor(states.reshape(-1, 4))[:, 1].reshape(21, 21)
    agreement = controller.compute_agreement(
        controller.PolicyGrid(states, right), GAINS
    )
    assert 0.8 < agreement < controller.MIN_LINEAR_AGREEMENT


def test_position_penalty_is_detected():
    assert controller.reward_depends_on_position(PositionPenalty(main.env))
    assert not controller.reward_depends_on_position(main.env)


def test_report_requires_a_trained_actor_and_its_env(monkeypatch):
    runs = {"policy_network.keras": run_script(SCRIPT)}
    make_linear_actor(np.zeros(4)).save("policy_network.keras")
    runs["no controller"] = run_script(SCRIPT)
    monkeypatch.setattr(main, "env", gym.wrappers.NormalizeObservation(main.env))
    runs["normalization statistics"] = run_script(SCRIPT)
    monkeypatch.setattr(main, "env", gym.make("Acrobot-v1"))
    runs["not a cart-pole"] = run_script(SCRIPT)
    for cause, run in runs.items():
        assert_refused(run, cause)
        assert run.output == ""
    assert list(read_files()) == ["policy_network.keras"]
