"""Every Python block in the README runs, and following it leaves a clone clean."""

import re
import shutil
import subprocess
from dataclasses import replace
from textwrap import indent

import gymnasium as gym
import keras
import matplotlib.pyplot as plt
import numpy as np
import pytest
from conftest import (
    ENV,
    MAIN,
    Q_LEARNING,
    ROOT,
    SHORT_EPISODES,
    TRAINING,
    make_callback,
    make_cart_pole,
    read_files,
    run_script,
)
from reference import BIAS_SCALE, INPUT_SIZES, backward, make_linear_actor, scale_last

import main

README = (ROOT / "README.md").read_text("utf-8")
BLOCKS = re.findall(r"```(\w*)\n(.*?)```", README, re.DOTALL)
(OUTPUT,) = [code for language, code in BLOCKS if language == "text"]
(
    CENTRED,
    FALL_PENALTY,
    HEAVY_CART,
    CREATE_TRACES,
    USE_TRACES,
    RESET_TRACES,
    LOGGER,
    COMPARE,
    N_STEP,
    TRAIN_FURTHER,
) = [code for language, code in BLOCKS if language == "python"]


@pytest.fixture
def one_step_episodes(monkeypatch):
    """Truncate each episode after one step, and skip compiling updater."""
    monkeypatch.setattr(main, "env", make_cart_pole(max_episode_steps=1))
    monkeypatch.setattr(main, "DEFAULT", replace(main.DEFAULT))
    monkeypatch.setattr(main, "eager", True)


def make_edited_env(block):
    return run_script(MAIN, "", {ENV: rf"\g<0>\n{block}"}, "def seed_env(").env


@pytest.mark.xdist_group("default")
def test_sample_output_matches_the_default_run(default_run):
    for line in OUTPUT.splitlines():
        assert line in default_run.output.splitlines()


def test_centred_wrapper():
    env = make_edited_env(CENTRED)
    env.unwrapped.state = np.array([-1.2, 0, 0, 0])
    assert env.reward(1.0) == 0.75


def test_fall_penalty_wrapper():
    env = make_edited_env(FALL_PENALTY)
    env.reset(seed=0)
    rewards = [env.step(1)[1] for _ in range(8)]
    assert rewards == 7 * [1] + [-100]


def test_heavy_cart_conserves_momentum():
    env = make_edited_env(HEAVY_CART)
    env.reset()
    env.unwrapped.state = np.zeros(4)
    (_, velocity, _, angular_velocity), *_ = env.step(1)
    momentum = 10 * velocity + 0.1 * (velocity + 0.5 * angular_velocity)
    assert momentum == pytest.approx(10 * 0.02)  # 10 N for 0.02 s


def test_eligibility_traces_sum_one_episodes_gradients():
    edits = {
        r"def updater\(": rf"{CREATE_TRACES}test_callback.net = value_network\n\g<0>",
        r"    value_grads = tape\.gradient.*": indent(USE_TRACES, 4 * " "),
        r"episode_rewards = \[\]": "\\g<0>\n" + indent(RESET_TRACES, 8 * " "),
    }
    steps = []
    logger = make_callback(
        on_action=lambda state, *_: steps.append((logger.net.get_weights(), state))
    )
    run = run_script(MAIN, "--episodes 2 --no-save", edits, TRAINING, logger)
    expected = [0, 0, 0, 0]
    for weights, state in steps[int(run.rewards[0]) :]:
        gradients = backward(weights, state / INPUT_SIZES, np.ones(1))
        pairs = zip(expected, scale_last(gradients, BIAS_SCALE), strict=True)
        expected = [0.99 * 0.5 * trace + gradient for trace, gradient in pairs]
    for actual, trace in zip(run.eligibilities, expected, strict=True):
        np.testing.assert_allclose(actual, trace, rtol=1e-5, atol=1e-4)


def test_logger_stops_when_solved(monkeypatch):
    """One-step episodes with a reward of 5,000 total 47,500 in the tenth."""
    env = gym.wrappers.TransformReward(
        make_cart_pole(max_episode_steps=1), lambda _: 5000
    )
    monkeypatch.setattr(main, "env", env)
    variables = {}
    exec(LOGGER, variables)
    assert len(variables["td_errors"]) == 10


@pytest.mark.filterwarnings("ignore:.*non-interactive")
def test_comparison_trains_new_networks_at_each_rate(one_step_episodes):
    variables = {}
    exec(COMPARE.replace("n_episodes=30", "n_episodes=2"), variables)
    assert len(plt.gca().lines) == 9 and len(plt.gca().get_legend().get_texts()) == 3
    optimizer = variables["policy"].optimizer
    assert optimizer.iterations.numpy() == 2  # Only the last run's steps
    assert optimizer.learning_rate.numpy() == pytest.approx(variables["rate"])


def test_n_step_example_learns():
    variables = {}
    exec(N_STEP.replace(" 30,", " 20,"), variables)
    rewards = variables["rewards"]
    assert variables["value"].optimizer.iterations.numpy() == sum(rewards)
    assert np.mean(rewards[-5:]) > 300


@pytest.mark.parametrize("time_limit, terminated", [(6, False), (500, True)])
def test_n_step_buffer_is_flushed(time_limit, terminated):
    variables, updates = {}, []
    exec(N_STEP.split("n_step =")[0], variables)
    variables["fast_updater"] = lambda *arguments: updates.append(arguments[2:])
    n_step = variables["NStep"](4)
    env = make_cart_pole(max_episode_steps=time_limit)
    networks = make_linear_actor(np.zeros(4), 1e9), main.new_networks(0)[1]
    options = {"seed": 0, "callbacks": [n_step], "compile_updater": False}
    *_, (length,) = main.train_policy_value_networks(
        env, *networks, n_step.update, 1, 0.5, **options
    )
    assert len(updates) == length
    states = [update[0] for update in updates] + [np.float32(env.unwrapped.state)]
    for index, (_, _, last, total, discount, terminal) in enumerate(updates):
        n = min(4, len(updates) - index)
        assert (total, discount) == (2 - 2 * 0.5**n, 0.5**n)
        assert terminal == (terminated and index + n == length)
        np.testing.assert_array_equal(last, states[index + n])


def test_format_1_trains_further(saved_files, one_step_episodes):
    before = np.load("rewards.npy").tolist()
    exec(TRAIN_FURTHER, {})
    assert np.load("rewards.npy").tolist() == before + 50 * [1]
    critic = keras.models.load_model("value_network.keras")
    assert critic.optimizer.iterations.numpy() == sum(before) + 50


@pytest.mark.parametrize("page", [ROOT / "README.md", ROOT / "figures/README.md"])
def test_local_links_resolve_and_use_tracked_images(page):
    pattern = r'(?:\]\(|src="|href=")(?!https:)([^)"]+)'
    links = re.findall(pattern, page.read_text("utf-8"))
    assert len(links) > 4
    for link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists()
        assert target.suffix == ".md" or target.parent == ROOT / "figures/readme"
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            slugs = [re.sub(r"[^\w -]", "", text.lower()) for text in headings]
            assert anchor in [slug.replace(" ", "-") for slug in slugs]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_ignores_generated_files():
    edits = {ENV: f"{SHORT_EPISODES[ENV]}; env = gym.wrappers.NormalizeReward(env)"}
    run_script(MAIN, "--episodes 1 --gamma 0.5", edits)
    run_script(Q_LEARNING, "--episodes 1", edits)
    assert len(read_files()) > 12
    open("uv.lock", "w").close()
    shutil.copy(ROOT / ".gitignore", ".")
    subprocess.run(["git", "init", "-q"], check=True)
    status = subprocess.check_output(["git", "status", "--short"], text=True)
    assert status == "?? .gitignore\n"
