"""Edits to env: the scores follow them, and each plot is correct or skipped."""

import os
import re
import sys
from pathlib import Path
from unittest.mock import Mock

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from conftest import (
    ENV,
    MAIN,
    OBSERVATION_NOISE,
    SCORES,
    TIMES_TEN,
    TRAINING,
    make_callback,
    make_cart_pole,
    run_script,
    skip_update,
)
from gymnasium import wrappers
from gymnasium.envs.classic_control import CartPoleEnv
from homework import scale_reward
from reference import make_linear_actor, stub_actor

import animation
import main

GAINS = np.array([0.04, 0.05, 1, 0.26])


def balance_pole(state):
    return int(state @ GAINS > 0)


class EzPickleCartPole(CartPoleEnv, gym.utils.EzPickle):
    """Like LunarLander, it is rebuilt by deepcopy, which loses later edits."""

    def __init__(self):
        CartPoleEnv.__init__(self)
        gym.utils.EzPickle.__init__(self)


def make_edited_ez_pickle_env():
    env = EzPickleCartPole()
    env.gravity = 300
    return env


class ScaledCartPole(CartPoleEnv):
    def reset(self, **options):
        state, info = super().reset(**options)
        return 10 * state, info

    def step(self, action):
        state, *rest = super().step(action)
        return 10 * state, *rest


class FileLogger(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.file = open(os.devnull, "w")  # noqa: SIM115


class ResetOnLean(gym.Wrapper):
    def step(self, action):
        state, *rest = self.env.step(action)
        return self.env.reset()[0] if abs(state[2]) > 0.3 else state, *rest


def make_env_with_global_reward():
    env = make_cart_pole()
    env.reset(seed=0)
    return wrappers.TransformReward(env, lambda r: r - abs(env.unwrapped.state[0]))


def make_env_with_global_threshold():
    env = make_cart_pole()
    return wrappers.TransformReward(env, lambda r: r * (env.unwrapped.state[0] < 2))


def make_env_with_global_observation():
    env = make_cart_pole()
    env.reset(seed=0)
    return wrappers.TransformObservation(
        env, lambda _: np.float32(env.unwrapped.state), None
    )


def make_env_with_global_reset():
    class LeaningStart(gym.Wrapper):
        def reset(self, **options):
            _, info = self.env.reset(**options)
            env.unwrapped.state = np.array([0, 0, 0.1, 0])
            return np.float32([0, 0, 0.1, 0]), info

    env = LeaningStart(make_cart_pole())
    return env


def make_env_with_global_curriculum():
    class Curriculum(gym.Wrapper):
        def reset(self, **options):
            env.unwrapped.force_mag *= 0.99
            return self.env.reset(**options)

    env = Curriculum(make_cart_pole())
    return env


def make_env_with_reversed_actions():
    return wrappers.TransformAction(make_cart_pole(), lambda action: 1 - action, None)


def make_stacked_env():
    stacked = wrappers.FrameStackObservation(make_cart_pole(), 2)
    return wrappers.FlattenObservation(stacked)


def make_noisy_env():
    variables = {"gym": gym, "np": np, "env": make_cart_pole()}
    exec(OBSERVATION_NOISE, variables)
    return variables["env"]


@pytest.mark.parametrize(
    "make_env, cause",
    [
        (make_env_with_global_reward, "self.unwrapped"),
        (make_env_with_global_threshold, "self.unwrapped"),
        (make_env_with_global_observation, "self.unwrapped"),
        (make_env_with_global_reset, "self.unwrapped"),
        (make_env_with_global_curriculum, "force_mag"),
        (make_env_with_reversed_actions, "right"),
        (lambda: ResetOnLean(make_cart_pole()), "resets the cart"),
        (lambda: FileLogger(make_cart_pole()), "cannot be copied"),
        (lambda: gym.make("Acrobot-v1"), "not a cart-pole"),
    ],
)
def test_incorrect_plot_is_skipped_with_one_line(make_env, cause, capsys):
    env = make_env()
    state = env.unwrapped.state
    assert not animation.can_render(env, "the plots") and env.unwrapped.state is state
    (line,) = capsys.readouterr().out.splitlines()
    assert "the plots" in line and cause in line


def test_copies_never_change_the_original():
    env = make_env_with_global_curriculum()
    animation.get_render_error(env)
    returns = animation.estimate_returns(env, stub_actor, 0.5)
    animation.Angle_value_animation(stub_actor, env, 0.5, returns)
    assert env.unwrapped.force_mag == 10


@pytest.mark.parametrize("make_rng", [np.random.default_rng, np.random.RandomState])
def test_each_copy_reseeds_a_wrappers_generator(make_rng):
    env = gym.Wrapper(make_cart_pole())
    env.noise = {"rng": make_rng(0)}

    def draw_samples():
        return [animation.copy_env(env, n).noise["rng"].random() for n in range(20)]

    assert len(set(draw_samples())) == 20 and draw_samples() == draw_samples()
    assert env.noise["rng"].random() == make_rng(0).random()


def test_copy_keeps_the_edits_of_an_ez_pickle_env():
    env = make_edited_ez_pickle_env()
    assert animation.can_render(env, "the plots")
    assert animation.estimate_returns(env, make_linear_actor(1e9 * GAINS), 0.9)[0] < 5


@pytest.mark.parametrize(
    "make_env, observe, tolerance",
    [
        (ScaledCartPole, lambda state: 10 * state, 1e-6),
        (make_stacked_env, lambda state: np.tile(state, 2), 1e-6),
        (lambda: wrappers.DelayObservation(make_cart_pole(), 3), np.array, 1e-6),
        (lambda: wrappers.Autoreset(make_cart_pole()), np.array, 1e-6),
        (lambda: wrappers.MaxAndSkipObservation(make_cart_pole()), np.array, 1e-6),
        (make_noisy_env, np.array, 0.012),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_sweep_uses_the_wrappers_observations(make_env, observe, tolerance):
    critic = Mock(side_effect=np.array)
    assert animation.can_render(make_env(), "the plots")
    animation.Angle_value_animation(critic, make_env())
    angles = np.radians(np.linspace(-24, 24, 101))
    expected = [observe(np.array([0, 0, angle, 0])) for angle in angles]
    np.testing.assert_allclose(critic.call_args.args[0], expected, atol=tolerance)


def test_rollouts_are_not_reset_at_the_time_limit():
    env = wrappers.Autoreset(make_cart_pole(max_episode_steps=15))
    (rewards,) = animation.run_rollouts_from(np.zeros((1, 4)), env, lambda _: [1], 50)
    assert rewards == 9 * [1]


def test_evaluate_uses_env_itself():
    assert main.evaluate(balance_pole, EzPickleCartPole(), 0, 3).min() == 500
    assert main.evaluate(balance_pole, make_edited_ez_pickle_env(), 0, 3).max() < 100


def test_uncopyable_env_still_trains_scores_and_saves():
    edits = {ENV: r"\g<0>; env = gym.Wrapper(env); env.log = (line for line in [])"}
    Path("figures").mkdir()
    Path("figures/policy.png").write_text("from an earlier run")
    Path("figures/value.png").write_text("from an earlier run")
    run = run_script(MAIN, "--episodes 1 --record run.gif", edits)
    assert run.error is None and "Greedy policy" in run.output
    assert "Skipping the policy and value plots" in run.output
    assert os.listdir("figures") == ["rewards.png"] and Path("rewards.npy").exists()
    assert "Skipping the live view" in run.output and not Path("run.gif").exists()


@pytest.mark.parametrize("name", ["RecordVideo", "HumanRendering", "RenderCollection"])
def test_copy_never_renders(name, monkeypatch):
    for module in "moviepy", "moviepy.video.io.ImageSequenceClip":
        monkeypatch.setitem(sys.modules, module, Mock())
    render = Mock(return_value=np.zeros((4, 6, 3), np.uint8))
    monkeypatch.setattr(CartPoleEnv, "render", render)
    env = make_cart_pole(render_mode="rgb_array", disable_env_checker=True)
    if name == "HumanRendering":
        monkeypatch.setattr(wrappers.HumanRendering, "_render_frame", render)
    env = getattr(wrappers, name)(env, *["videos"] * (name == "RecordVideo"))
    env.handle = env.unwrapped.screen = (x for x in "cannot be copied")
    env = scale_reward(env, 2)
    env.reset()
    env.step(0)
    assert render.called

    render.reset_mock()
    assert animation.can_render(env, "the plots")
    returns = animation.estimate_returns(env, make_linear_actor(1e9 * GAINS), 0.5)
    assert returns[10] == pytest.approx(4, abs=0.01) and not render.called
    del env.env.handle
    env.unwrapped.screen = None
    env.close()


def test_plots_do_not_update_a_normalizer():
    inner = wrappers.NormalizeObservation(make_cart_pole())
    env = wrappers.NormalizeReward(inner)
    env.reset(seed=0)
    for action in 0, 1, 1, 0, 0, 1:
        env.step(action)
    counts = inner.obs_rms.count, env.return_rms.count
    assert animation.can_render(env, "the plots")
    (observation,) = animation.get_observations(env, np.array([[0, 0, 0.418, 0]]))
    assert (inner.obs_rms.count, env.return_rms.count) == counts
    assert inner.update_running_mean and env.update_running_mean
    expected = ([0, 0, 0.418, 0] - inner.obs_rms.mean) / np.sqrt(inner.obs_rms.var)
    assert observation == pytest.approx(expected, rel=1e-2)


def test_normalized_observations_are_not_scaled_again(monkeypatch):
    monkeypatch.setattr(main, "env", wrappers.NormalizeObservation(make_cart_pole()))
    for network in main.new_networks(0):
        assert type(network.layers[0]).__name__ == "Dense"


class Deadline(wrappers.TimeLimit):
    pass


@pytest.mark.parametrize(
    "env, length",
    [
        (make_cart_pole().unwrapped, 500),
        (make_cart_pole(max_episode_steps=700), 700),
        (Deadline(CartPoleEnv(), 600), 600),
    ],
)
def test_episodes_end_at_envs_time_limit_or_at_500(env, length):
    networks = make_linear_actor(1e9 * GAINS), main.new_networks(0)[1]
    *_, rewards = main.train_policy_value_networks(env, *networks, skip_update, 1)
    assert rewards == [length] == main.evaluate(balance_pole, env, 0, 1).tolist()
    assert animation.plot_rewards(env, rewards).axes[0].get_ylim()[1] > length


def test_max_episode_steps_above_the_time_limit_raises():
    with pytest.raises(ValueError, match="1000.*500.*gym.make"):
        main.train_policy_value_networks(
            main.env, *main.new_networks(0), main.updater, max_episode_steps=1000
        )


@pytest.mark.parametrize(
    "space", [gym.spaces.Discrete(3, start=-1), gym.spaces.Box(-1, 1, (1,))]
)
def test_output_index_is_never_used_as_another_kind_of_action(space):
    env = wrappers.TransformAction(
        make_cart_pole(), lambda a: int(np.any(a > 0)), space
    )
    actor, critic = main.new_networks(0)
    with pytest.raises(ValueError, match="Discrete and start at 0"):
        main.train_policy_value_networks(env, actor, critic, main.updater, 1)
    with pytest.raises(ValueError, match="Discrete and start at 0"):
        main.evaluate(main.greedy(actor), env, 0)
    assert main.evaluate(lambda _: env.action_space.sample(), env, 0).min() > 5


def test_scaled_reward_is_learned_and_each_line_ends_with_the_steps():
    edits = {ENV: rf"\g<0>; {TIMES_TEN}"}
    run = run_script(MAIN, "--episodes 12 --no-save", edits, SCORES)
    steps = [int(n) for n in re.findall(r"(?m) (\d+) steps$", run.output)]
    scores = re.findall(r"(?m)^\w+ \w+: +(\S+) \+- .* (\S+) steps$", run.output)
    totals, lengths = np.array(scores, float).T
    assert len(scores) == 2 and totals == pytest.approx(10 * lengths)
    assert run.rewards == [10 * n for n in steps]
    assert np.mean(steps[-3:]) > 150


@pytest.mark.parametrize(
    "env, limits",
    [
        (scale_reward(make_cart_pole(), 0.1), (0, 11)),
        (scale_reward(make_cart_pole(), -1), (-110, 10)),
        (scale_reward(make_cart_pole(), 0), (0, 0.1)),
        (make_cart_pole(sutton_barto_reward=True), (-1.1, 0.1)),
    ],
)
def test_value_limits_follow_the_reward(env, limits):
    sweep = animation.Angle_value_animation(lambda states: 0 * states, env, 0.99)
    assert sweep.ax.get_ylim() == pytest.approx(limits)


def test_threshold_is_drawn_only_if_reachable():
    assert animation.get_reward_threshold(make_cart_pole()) == 475
    assert not animation.get_reward_threshold(make_cart_pole(max_episode_steps=200))


def test_negative_rewards_are_plotted_without_a_threshold():
    env = make_cart_pole(sutton_barto_reward=True)
    (ax,) = animation.plot_rewards(env, [-1, -1]).axes
    low, high = ax.get_ylim()
    assert -2 < low < -1 and 0 < high < 1
    assert ax.get_legend_handles_labels()[1] == ["Episode", "Mean of 20"]
    returns = animation.estimate_returns(env, make_linear_actor(np.zeros(4)), 0.99)
    sweep = animation.Angle_value_animation(lambda s: s[:, :1], env, 0.99, returns)
    assert sweep.ax.get_ylim()[0] < returns.min() < 0


@pytest.mark.parametrize(
    "env",
    [
        "gym.wrappers.FrameStackObservation(gym.make('CartPole-v1'), 4)",
        "gym.make('Acrobot-v1')",
        "gym.make('Pendulum-v1')",
    ],
)
def test_env_that_does_not_fit_the_networks_raises(env):
    with pytest.raises((TypeError, AttributeError, tf.errors.InvalidArgumentError)):
        run_script(MAIN, "", {ENV: f"env = {env}"}, "def updater(")


def test_flattened_frozen_lake_trains():
    edits = {
        ENV: "env = gym.wrappers.FlattenObservation(gym.make('FrozenLake-v1'))",
        "scale_inputs: bool = True": "scale_inputs: bool = False",
    }
    actions = set()
    logger = make_callback(on_action=lambda _, action, __: actions.add(action))
    run = run_script(MAIN, "--episodes 4 --no-save --eager", edits, TRAINING, logger)
    assert run.error is None and actions == {0, 1, 2, 3}
