"""The critic's initial value suits env and gamma, and never replaces a user's."""

import keras
import numpy as np
import pytest
from conftest import (
    ENV,
    MAIN,
    Q_LEARNING,
    TIMES_TEN,
    assert_same_weights,
    make_cart_pole,
    run_script,
)
from gymnasium import wrappers
from homework import ShapedReward, scale_reward

import main


def train_networks(env, networks, gamma=None, n_episodes=2):
    return main.train_policy_value_networks(
        env, *networks, main.updater, n_episodes, gamma, seed=0
    )


def get_value_at_origin(critic):
    return critic(np.zeros((1, 4))).numpy().item()


def get_initial_value(env, critic, gamma=None):
    train_networks(env, (None, critic), gamma, n_episodes=0)
    return get_value_at_origin(critic)


def make_scaled_env(factor):
    return scale_reward(make_cart_pole(), factor)


@pytest.mark.parametrize(
    "env, expected",
    [
        (make_scaled_env(0.1), 1),
        (make_scaled_env(-1), 0),
        (ShapedReward(make_cart_pole(), terminal=-100), 10),
        (make_cart_pole(sutton_barto_reward=True), 0),
    ],
)
def test_initial_value_follows_reward_and_gamma(env, expected):
    _, critic = main.new_networks(0)
    assert get_initial_value(env, critic, 0.9) == pytest.approx(expected)


def test_initial_value_ignores_the_first_normalized_reward():
    """NormalizeReward's first reward is 71, since its variance estimate is near 0."""
    _, critic = main.new_networks(0)
    env = wrappers.NormalizeReward(make_cart_pole())
    assert 50 < get_initial_value(env, critic) < 200


@pytest.mark.parametrize("bias_scale", [1, 10])
def test_initial_value_is_independent_of_bias_scale(monkeypatch, bias_scale):
    with monkeypatch.context() as patch:
        patch.setattr(main, "DEFAULT", main.Recipe(bias_scale=bias_scale))
        _, critic = main.new_networks(0)
    assert get_initial_value(main.env, critic) == pytest.approx(100)


def test_initial_value_adds_no_reset(monkeypatch):
    """An extra reset would advance a curriculum."""
    reset_counts = []
    for optimistic in False, True:
        monkeypatch.setattr(main, "DEFAULT", main.Recipe(optimistic_critic=optimistic))
        seeds = []
        env = make_cart_pole()
        reset = env.reset
        env.reset = lambda seed=None, log=seeds, f=reset: log.append(seed) or f()
        get_initial_value(env, main.new_networks(0)[1])
        reset_counts.append(len(seeds))
    assert reset_counts == [1, 1]


def test_arguments_give_the_same_run_as_settings(monkeypatch):
    env = make_scaled_env(10)
    _, expected_critic, expected = train_networks(env, main.new_networks(0), 0.9)
    monkeypatch.setattr(main, "env", env)
    monkeypatch.setattr(main, "gamma", 0.9)
    _, critic, rewards = train_networks(env, main.new_networks(0))
    assert rewards == expected
    assert_same_weights(critic, expected_critic)


def test_trained_critic_and_its_copy_keep_their_weights():
    _, trained, _ = train_networks(main.env, main.new_networks(0))
    _, trained_copy = main.new_networks(1)
    trained_copy.set_weights(trained.get_weights())
    expected = get_value_at_origin(trained)
    for critic in trained, trained_copy:
        assert get_initial_value(make_scaled_env(10), critic, 0.5) == expected


def test_initial_value_is_set_only_once():
    _, critic = main.new_networks(0)
    assert get_initial_value(make_scaled_env(-1), critic) == 0
    assert get_initial_value(make_scaled_env(10), critic) == 0


def test_user_built_and_loaded_critics_keep_their_weights():
    built = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    main.new_networks(0)[1].save("untrained.keras")
    for critic in built, keras.models.load_model("untrained.keras"):
        assert get_initial_value(main.env, critic) == 0


def test_custom_bias_initializer_is_kept():
    edits = {r"bias_initializer=\w+": "bias_initializer='zeros'"}
    run = run_script(MAIN, "", edits, "def compiled(")
    run.train_policy_value_networks(run.env, None, run.value_network, run.updater, 0)
    assert get_value_at_origin(run.value_network) == 0


def test_gamma_1_sets_no_initial_value():
    _, critic = main.new_networks(0)
    assert get_initial_value(main.env, critic, 1) == 0


def test_q_network_starts_at_the_same_value():
    run = run_script(Q_LEARNING, "", {ENV: rf"\g<0>; {TIMES_TEN}"}, "def q_network_com")
    assert run.q_network.get_weights()[-1] == pytest.approx([1000, 1000])
