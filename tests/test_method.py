"""The actor-critic's arithmetic, that it learns, and that its critic is accurate."""

import gymnasium as gym
import numpy as np
import pytest
import reference
import study
from conftest import make_callback, make_cart_pole
from experiment import count_episodes_to_threshold
from reference import make_linear_actor, run_episode

import animation
import main


class ScriptedEnv(gym.Env):
    """One-step episodes with every kind of ending. It checks each update in NumPy."""

    action_space = gym.spaces.Discrete(2)
    OUTCOMES = 2 * [  # Reward, terminated, truncated
        (1, True, False),
        (1, False, False),
        (1, False, True),
        (500, False, False),
    ]

    def __init__(self, networks, gamma, printed):
        self.networks, self.gamma, self.printed = networks, gamma, printed
        self.rng = np.random.default_rng(5)
        self.check_count = 0
        self.optimizers = reference.make_optimizers(printed)

    def sample_state(self):
        return (self.rng.uniform(-1, 1, 4) * reference.INPUT_SIZES).astype(np.float32)

    def reset(self, seed=None):
        super().reset(seed=seed)
        self.state = self.sample_state()
        return self.state, {}

    def step(self, action):
        self.before = [network.get_weights() for network in self.networks]
        state_next, outcome = self.sample_state(), self.OUTCOMES[self.check_count]
        self.transition = self.state, action, state_next, *outcome[:2]
        return state_next, *outcome, {}

    def check_update(self, td_error):
        expected, *both_gradients = reference.compute_gradients(
            *self.before, self.transition, self.gamma, self.printed
        )
        assert td_error == pytest.approx(expected, abs=1e-4)
        for i, gradients in enumerate(both_gradients):
            assert reference.compute_norm(gradients) > 10 or self.transition[3] == 1
            if i == 0 or self.printed:
                gradients = reference.clip_gradients(gradients)
            rate = 0.001 if self.printed else reference.LEARNING_RATES[i]
            deltas = self.optimizers[i].compute_deltas(gradients, rate)
            after = self.networks[i].get_weights()
            reference.assert_weights_changed_by(self.before[i], after, deltas)
        self.check_count += 1


@pytest.mark.parametrize(
    "printed, gamma, eager",
    [(False, 0.99, False), (False, 0.9, True), (True, 0.9, False)],
)
def test_weight_updates_match_numpy(monkeypatch, printed, gamma, eager):
    """Through the real loop, so that a truncation taken as a termination would fail."""
    monkeypatch.setattr(main, "as_printed", printed)
    monkeypatch.setattr(main, "gamma", gamma)
    monkeypatch.setattr(main, "eager", eager)
    networks = main.new_networks(0)
    env = ScriptedEnv(networks, gamma, printed)
    callbacks = [make_callback(on_update=env.check_update)]
    main.train_policy_value_networks(
        env, *networks, main.updater, 8, max_episode_steps=1, callbacks=callbacks
    )
    assert env.check_count == 8


def test_as_printed_networks_match_the_lecture(monkeypatch):
    monkeypatch.setattr(main, "as_printed", True)
    policy, value = main.new_networks(0)
    main.train_policy_value_networks(main.env, policy, value, main.updater, 0)
    layers = [(x.units, x.activation.__name__) for x in policy.layers + value.layers]
    assert layers == [(32, "relu"), (2, "softmax"), (32, "relu"), (1, "linear")]
    assert value.get_weights()[-1] == 0 and policy.get_weights()[-2].all()


def test_initial_policy_is_uniform():
    policy, _ = main.new_networks(0)
    assert (policy(np.ones((1, 4))).numpy() == 0.5).all()


@pytest.mark.xdist_group("default")
def test_default_run_reaches_the_threshold(default_run):
    assert count_episodes_to_threshold(default_run.rewards) <= 35
    states = animation.make_angle_states(np.array([-0.1, 0.1]))
    assert np.diag(default_run.policy_network(states)).min() > 0.9


@pytest.mark.xdist_group("default")
def test_default_critic_has_a_small_bias(default_run):
    networks = default_run.policy_network, default_run.value_network
    assert abs(study.estimate_bias(main.env, *networks)) < 10


@pytest.mark.parametrize("clip", [False, True])
def test_only_an_unclipped_critic_learns_a_random_policys_value(monkeypatch, clip):
    """A good actor cannot hide a bad critic here: the return is about 20."""
    monkeypatch.setattr(main, "DEFAULT", main.Recipe(policy_rate=0, clip_critic=clip))
    actor, critic = main.new_networks(0)
    predict, values = main.compiled(main.predict_single), []
    logger = make_callback(
        on_episode_end=lambda *_: values.extend(predict(critic, np.zeros(4)))
    )
    main.train_policy_value_networks(
        main.env, actor, critic, main.updater, 80, seed=0, callbacks=[logger]
    )
    returns = animation.estimate_returns(main.env, main.compiled(actor), 0.99)
    assert (abs(np.mean(values[50:]) - returns[8:13].mean()) > 8) == clip


@pytest.mark.parametrize("gamma", [0.9, 0.99])
def test_monte_carlo_returns_match_a_plain_loop(gamma):
    gains = np.array([0, 0, 1, 0])  # A poor policy, scaled to be deterministic
    actor = main.compiled(make_linear_actor(1e9 * gains))
    returns = animation.estimate_returns(main.env, actor, gamma)
    env = make_cart_pole()
    expected = [
        run_episode(env, lambda state: int(state @ gains > 0), gamma, angle=angle)
        for angle in animation.get_rollout_angles(env)
    ]
    # At index 10 the pole is upright, and the first action is random.
    np.testing.assert_allclose(np.delete(returns, 10), np.delete(expected, 10), 3e-3)
    assert np.ptp(expected) > 1


def test_monte_carlo_returns_sample_actions_and_ignore_the_time_limit():
    gains, rng = np.array([0, 0, 8, 1]), np.random.default_rng(1)
    env = make_cart_pole(max_episode_steps=5)

    def policy(state):
        return int(rng.random() < 1 / (1 + np.exp(-state @ gains)))

    angles = animation.get_rollout_angles(env).repeat(10)
    expected = [run_episode(env, policy, 0.99, angle=angle) for angle in angles]
    actor = main.compiled(make_linear_actor(gains))
    returns = animation.estimate_returns(env, actor, 0.99)
    assert 20 < returns.mean() == pytest.approx(np.mean(expected), abs=6)


def test_updater_requires_terminated():
    state = np.zeros(4)
    with pytest.raises(TypeError, match="terminated"):
        main.updater(*main.new_networks(0), state, 0, state, 1.0, 0.99)
