"""Callbacks, seeding and evaluation, as a user's own experiment uses them."""

import random
from unittest.mock import Mock

import gymnasium as gym
import keras
import numpy as np
import pytest
from conftest import (
    CALLBACKS,
    MAIN,
    Q_LEARNING,
    SEED_0_REWARDS,
    SHORT_EPISODES,
    TRAINING,
    make_callback,
    make_cart_pole,
    run_script,
    skip_update,
)
from gymnasium import wrappers
from reference import make_linear_actor

import animation
import main


def train_without_updates(env, n_episodes, *callbacks, **options):
    actor = make_linear_actor([0, 0, 8, 1])
    critic = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    *_, rewards = main.train_policy_value_networks(
        env, actor, critic, skip_update, n_episodes, callbacks=callbacks, **options
    )
    return rewards


def test_hooks_are_called_in_order_with_each_steps_data():
    hooks = Mock(**{"on_episode_end.return_value": None})
    rewards = train_without_updates(make_cart_pole(max_episode_steps=2), 2, hooks)
    names = [name for name, _, _ in hooks.method_calls]
    assert names == 2 * (2 * ["on_action", "on_update"] + ["on_episode_end"])
    hooks.on_episode_end.assert_called_with(rewards, False)
    for call in hooks.on_action.call_args_list:
        state, action, probability = call.args
        right = 1 / (1 + np.exp(-state @ [0, 0, 8, 1]))
        assert probability == pytest.approx([1 - right, right][action], abs=1e-5)


def test_true_stops_training_after_every_callback_has_run():
    stop = make_callback(on_episode_end=lambda rewards, _: len(rewards) == 2)
    later = make_callback(on_episode_end=Mock(return_value=False))
    assert len(train_without_updates(main.env, 9, stop, main.Callback(), later)) == 2
    assert later.on_episode_end.call_count == 2


@pytest.mark.parametrize("flags", ["", "--eager"])
def test_dict_from_updater_reaches_on_update_as_numpy(flags):
    edits = {"return td_error": "return {'td_error': td_error, 'loss': td_error**2}"}
    outputs = []
    logger = make_callback(on_update=outputs.append)
    flags += " --episodes 1 --no-save"
    run_script(MAIN, flags, edits | SHORT_EPISODES, TRAINING, logger)
    assert len(outputs) == 5
    for output in outputs:
        assert list(output) == ["td_error", "loss"]
        assert isinstance(output["loss"], np.floating)
        assert output["loss"] == pytest.approx(output["td_error"] ** 2)


@pytest.mark.parametrize("script", [MAIN, Q_LEARNING])
def test_no_dashboard_without_a_window_or_a_recording(monkeypatch, script):
    monkeypatch.setattr(animation, "Dashboard", None)
    run = run_script(script, "--episodes 1 --no-save", SHORT_EPISODES, TRAINING)
    assert run.rewards == [5]


def log_initial_states(states):
    """Return a wrapper around the cart-pole that appends each reset's state."""

    class Logger(gym.Wrapper):
        def reset(self, **options):
            state, info = self.env.reset(**options)
            states.append(tuple(state))
            return state, info

    return Logger(make_cart_pole())


def test_unseeded_calls_differ_and_follow_new_networks():
    def run_calls(seed):
        states = []
        env = log_initial_states(states)
        main.new_networks(seed)
        for _ in range(5):
            train_without_updates(env, 1)
        return states

    states = run_calls(1)
    assert len(set(states)) == len(states) == 10
    assert states == run_calls(1) != run_calls(2)


def test_action_space_follows_the_seed():
    def sample_after_training(seed):
        train_without_updates(main.env, 0, seed=seed)
        return [main.env.action_space.sample() for _ in range(30)]

    assert sample_after_training(3) == sample_after_training(3)


class StatefulWrapper(gym.Wrapper):
    """Has a curriculum, and draws noise from every kind of generator."""

    def __init__(self, env):
        super().__init__(env)
        self.rng = np.random.default_rng(0)
        self.reset_count = 0

    def reset(self, **options):
        self.reset_count += 1
        self.unwrapped.force_mag *= 0.99
        return self.env.reset(**options)

    def step(self, action):
        state, reward, *rest = self.env.step(action)
        noise = self.rng.random() + self.np_random.random() + np.random.random()
        noise += random.random() + self.action_space.sample() + self.reset_count
        return state, reward + noise, *rest


@pytest.mark.parametrize("hook", ["on_episode_end", "on_update"])
def test_evaluate_does_not_change_training(hook):
    def train_networks(evaluates):
        env = StatefulWrapper(make_cart_pole(max_episode_steps=8))
        env = wrappers.NormalizeReward(wrappers.NormalizeObservation(env))

        def evaluate_policy(*_):
            if evaluates:
                assert main.evaluate(
                    lambda _: env.action_space.sample(), env, 0, 2
                ).all()

        main.new_networks(0)
        callback = make_callback(**{hook: evaluate_policy})
        return train_without_updates(env, 4, callback, seed=0)

    assert train_networks(True) == train_networks(False)


def test_script_can_evaluate_from_a_callback():
    callback = (
        "type('Evaluator', (Callback,), {'on_episode_end': lambda *_: "
        "print('Score', evaluate(greedy(policy_network), env, 0, 1))})()"
    )
    edits = {CALLBACKS: rf"\g<0> + [{callback}]"}
    run = run_script(MAIN, "--episodes 4 --no-save", edits, TRAINING)
    assert run.output.count("Score") == 4 and run.rewards == SEED_0_REWARDS


def test_new_networks_keeps_keras_settings():
    keras.config.set_dtype_policy("float64")
    keras.config.disable_traceback_filtering()
    try:
        actor, _ = main.new_networks(0)
        assert actor.weights[0].dtype == "float64"
        assert not keras.config.is_traceback_filtering_enabled()
    finally:
        keras.config.set_dtype_policy("float32")
        keras.config.enable_traceback_filtering()
