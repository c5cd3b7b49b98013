"""Q-learning's arithmetic, replay memory, exploration and evaluation."""

from pathlib import Path
from unittest.mock import Mock

import gymnasium as gym
import keras
import numpy as np
import pytest
from conftest import (
    ENV,
    Q_LEARNING,
    TRAINING,
    assert_refused,
    assert_same_weights,
    make_callback,
    make_cart_pole,
    run_script,
)
from homework import scale_reward
from reference import Adam, assert_weights_changed_by, backward, forward, run_episode

import q_learning

INPUT_SIZES = np.array([5, 3, 0.1, 1])


@pytest.mark.parametrize("printed, gamma", [(False, 0.99), (False, 0.9), (True, 0.99)])
def test_weight_updates_match_numpy(monkeypatch, printed, gamma):
    monkeypatch.setattr(q_learning, "as_printed", printed)
    monkeypatch.setattr(q_learning, "gamma", gamma)
    network = q_learning.create_network()
    rng, adam = np.random.default_rng(1), Adam(1e-7 if printed else 1)
    sizes = 1 if printed else INPUT_SIZES
    for t, terminal_count in enumerate([3, 0, 8]):
        before = network.get_weights()
        memory, gradients = q_learning.ReplayMemory(8, 4), []
        for i in range(8):
            state, state_next = rng.uniform(-1, 1, (2, 4)) * INPUT_SIZES
            action, terminated = rng.integers(2), i < terminal_count
            memory.add(state, action, state_next, 3.0, terminated)
            q_next = 0 if terminated else forward(before, state_next / sizes)[-1].max()
            error = forward(before, state / sizes)[-1][action] - (3 + gamma * q_next)
            upstream = 2 * error * np.eye(2)[action]
            gradients.append(backward(before, state / sizes, upstream))
        gradients = [np.mean(layer, axis=0) for layer in zip(*gradients, strict=True)]
        batch = memory.states, memory.actions, memory.states_next, memory.rewards
        q_learning.updater(network, *batch, memory.terminated, gamma)
        rate = 0.0001 if printed else 0.005 * 0.1 ** (t / 20_000)
        deltas = adam.compute_deltas(gradients, rate)
        assert_weights_changed_by(before, network.get_weights(), deltas)
    network.optimizer.iterations.assign(40_000)
    expected_rate = 1e-4 if printed else 5e-5
    assert float(network.optimizer.learning_rate) == pytest.approx(expected_rate)


def test_truncation_is_stored_as_nonterminal(monkeypatch):
    memory = q_learning.ReplayMemory(1000, 4)
    monkeypatch.setattr(q_learning, "ReplayMemory", lambda *_: memory)
    monkeypatch.setattr(q_learning, "env", make_cart_pole(max_episode_steps=18))
    monkeypatch.setattr(q_learning, "n_episodes", 20)
    rewards = q_learning.train_q_network(
        q_learning.create_network(), q_learning.updater
    )
    assert memory.added_count == sum(rewards) and 0 < memory.terminated.sum() < 20
    expected = np.abs(memory.states_next[:, 2]) > np.radians(12)
    np.testing.assert_array_equal(memory.terminated, expected)


def test_compiled_matches_eager_and_uses_gamma(monkeypatch):
    monkeypatch.setattr(q_learning, "n_episodes", 1)
    monkeypatch.setattr(q_learning, "env", make_cart_pole(max_episode_steps=8))
    networks = [q_learning.create_network() for _ in range(3)]
    settings = (False, 0.99), (True, 0.99), (True, 0.5)
    for network, (eager, gamma) in zip(networks, settings, strict=True):
        monkeypatch.setattr(q_learning, "eager", eager)
        monkeypatch.setattr(q_learning, "gamma", gamma)
        q_learning.train_q_network(network, q_learning.updater)
    fast, slow, other = (np.concatenate(n.get_weights(), axis=None) for n in networks)
    assert np.abs(fast - slow).max() < 1e-4 < 1e-2 < np.abs(fast - other).max()


def test_hooks_get_the_epsilon_greedy_probability_and_the_loss(monkeypatch):
    monkeypatch.setattr(q_learning, "n_episodes", 1)
    hooks = Mock()
    (length,) = q_learning.train_q_network(
        q_learning.create_network(), lambda *_: 7.0, [hooks]
    )
    probabilities = {round(call.args[2], 3) for call in hooks.on_action.call_args_list}
    assert probabilities == {0.475, 0.525}
    assert [call.args for call in hooks.on_update.call_args_list] == int(length) * [
        (7,)
    ]


@pytest.mark.parametrize("capacity", [1, 2, 7])
def test_replay_memory_keeps_the_latest_transitions(capacity):
    memory, rng = q_learning.ReplayMemory(capacity, 4), np.random.default_rng(0)
    for n in range(1, 25):
        memory.add(np.full(4, n), n, np.full(4, -n), 2 * n, n % 2)
        states, actions, states_next, rewards, terminated = memory.sample(300, rng)
        assert set(actions) == set(range(1, n + 1)[-capacity:])
        columns = np.array([states[:, 0], -states_next[:, 3], rewards / 2])
        assert (columns == actions).all() and (terminated == actions % 2).all()


@pytest.mark.parametrize("printed, decay", [(False, 0.97), (True, 0.988)])
def test_exploration_rate_decays_to_its_minimum(monkeypatch, printed, decay):
    monkeypatch.setattr(q_learning, "as_printed", printed)
    rates = [q_learning.get_exploration_rate(episode) for episode in (0, 1, 599)]
    assert rates == pytest.approx([0.95, 0.95 * decay, 0.001])


def test_best_checkpoint_is_saved():
    run = run_script(Q_LEARNING, "--episodes 3", through="def save_run(")
    means = {0: 5, 1: 9, 2: 9, 3: 7}
    run.variables["test_every"] = 1
    run.variables["evaluate_policy"] = lambda _, episode, seed: run.EvaluationResult(
        episode, means[episode], 0, 0
    )
    run.run_cell_with(TRAINING)
    saved = keras.models.load_model("q_network.keras")
    assert_same_weights(saved, run.checkpoints[2])
    assert_same_weights(saved, run.q_network)
    assert (saved.get_weights()[0] != run.checkpoints[3].get_weights()[0]).any()


DUELING_NETWORK = """
def q_network_com(optimizer):
    state = keras.Input([4])
    hidden = keras.layers.Dense(8, "relu")(state)
    value = keras.layers.Dense(1)(hidden)
    advantage = keras.layers.Dense(2)(hidden)
    q = value + advantage - keras.ops.mean(advantage, axis=1, keepdims=True)
    model = keras.Model(state, q)
    model.compile(optimizer)
    return model

def create_network("""


def test_dueling_network_with_early_stopping_saves_its_checkpoints():
    edits = {
        r"def create_network\(": DUELING_NETWORK,
        "test_every = 50": "test_every = 2",
    }
    stop = make_callback(on_episode_end=lambda rewards, _: len(rewards) == 3)
    run = run_script(Q_LEARNING, "", edits, callback=stop)
    assert run.error is None and len(np.load("q_rewards.npy")) == 3
    assert [result.games for result in q_learning.load_table()] == [0, 2, 3]
    assert len(list(Path("q_checkpoints").iterdir())) == 3
    states = np.ones((1, 4))
    saved = keras.models.load_model("q_network.keras")
    np.testing.assert_array_equal(saved(states), run.q_network(states))


def push_toward_lean(states):
    return 1 * (states[:, 2] > 0)


@pytest.mark.parametrize("is_copyable", [True, False])
def test_evaluation_scores_steps(monkeypatch, is_copyable):
    env = scale_reward(make_cart_pole(max_episode_steps=20), 0.1)
    env.log = None if is_copyable else (line for line in [])
    monkeypatch.setattr(q_learning, "env", env)
    monkeypatch.setattr(q_learning, "test_steps", 40)
    rng = env.np_random
    result = q_learning.evaluate_policy(push_toward_lean, 0, seed=0)
    plain_env = make_cart_pole()
    lengths = [
        run_episode(plain_env, lambda s: int(s[2] > 0), seed=seed, max_steps=40)
        for seed in np.random.SeedSequence(0).generate_state(100).tolist()
    ]
    assert 0 < result.completed == lengths.count(40) < 100
    assert result.mean == np.mean(lengths) and env.np_random is rng


@pytest.mark.parametrize("is_copyable", [True, False])
def test_evaluation_episodes_get_independent_wrapper_noise(monkeypatch, is_copyable):
    class RandomLength(gym.Wrapper):
        def step(self, action):
            state, reward, _, *rest = self.env.step(action)
            return state, reward, self.rng.random() < 0.5, *rest

    env = RandomLength(make_cart_pole())
    env.rng = np.random.default_rng(0)
    env.log = None if is_copyable else (line for line in [])
    monkeypatch.setattr(q_learning, "env", env)
    result = q_learning.evaluate_policy(push_toward_lean, 0, seed=0)
    # A geometric distribution with p = 0.5
    assert (result.mean, result.sd) == pytest.approx((2, 2**0.5), abs=0.45)


def test_other_env_is_refused():
    run = run_script(Q_LEARNING, "", {ENV: "env = gym.make('Acrobot-v1')"})
    assert_refused(run, "cart-pole")


@pytest.mark.filterwarnings("error::UserWarning")
def test_default_recipe_learns_and_replaces_old_checkpoints():
    Path("q_checkpoints").mkdir()
    Path("q_checkpoints/games_600.keras").write_text("from a longer run")
    Path("q_checkpoints/games_favourite.keras").write_text("a student's own")
    edits = {"test_steps = 3000": "test_steps = 220"}
    run_script(Q_LEARNING, "--episodes 101", edits, TRAINING)
    table = q_learning.load_table()
    assert [result.games for result in table] == [0, 50, 100, 101]
    assert table[0].mean < 50 and table[-1].mean > 200
    names = {path.stem for path in Path("q_checkpoints").iterdir()}
    assert names == {f"games_{row.games:03}" for row in table} | {"games_favourite"}
    assert not keras.models.load_model("q_checkpoints/games_050.keras").compiled
