"""Edits to the settings, the networks and the loop take effect."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from pathlib import Path

import keras
import numpy as np
import pytest
from conftest import (
    MAIN,
    Q_LEARNING,
    ROOT,
    SCORES,
    SEED_0_REWARDS,
    SHORT_EPISODES,
    TRAINING,
    make_callback,
    read_cells,
    run_script,
)

import main


def test_rerun_of_training_cell_starts_afresh_with_new_settings():
    run = run_script(MAIN, "--episodes 2", SHORT_EPISODES, TRAINING)
    run.run_cells("gamma = 0.9; as_printed = True; PRINTED.value_rate = 0.5")
    run.run_cell_with(TRAINING)
    critic = keras.models.load_model("value_network.keras")
    assert critic.optimizer.iterations.numpy() == np.load("rewards.npy").sum()
    assert critic.optimizer.learning_rate.numpy() == 0.5
    assert len(critic.layers) == 2 and main.get_gamma(critic) == 0.9


@pytest.mark.parametrize(
    "script, marker, name",
    [
        (MAIN, "def new_networks(", "policy_network"),
        (Q_LEARNING, "def q_network_com(", "q_network"),
    ],
)
def test_network_edit_before_training_is_kept(script, marker, name):
    run = run_script(script, "--episodes 1 --no-save", SHORT_EPISODES, marker)
    run.run_cells(f"{name}.compile(keras.optimizers.SGD())")
    network = run.variables[name]
    run.run_cells(*run.cells[run.find_cell(marker) + 1 : run.find_cell(TRAINING) + 1])
    assert run.variables[name] is network and network.optimizer.iterations.numpy() == 5


def test_rerun_keeps_a_network_that_the_user_has_replaced():
    run = run_script(MAIN, "--episodes 1 --no-save", SHORT_EPISODES, TRAINING)
    run.run_cells("policy_network = replacement = new_networks(7)[0]")
    run.run_cell_with(TRAINING)
    assert run.policy_network is run.replacement
    assert run.value_network.optimizer.iterations.numpy() == 5


def test_eager_runs_only_updater_as_python():
    edits = {
        "return td_error": "print('update'); return td_error",
        r"(def predict_single.*\n.*\n)": r"\1    print('predict')\n",
    }
    run = run_script(MAIN, "--episodes 1 --eager", SHORT_EPISODES | edits, TRAINING)
    lines = run.output.splitlines()
    assert lines.count("update") == 1 + 5
    assert lines.count("predict") == 2  # One trace and one check


def test_gamma_defaults_to_the_critics_own():
    actor, _ = main.new_networks(0)
    critic = keras.models.load_model(ROOT / "tests/format2/value_network.keras")
    gammas = []
    callbacks = [make_callback(on_update=gammas.append)]

    def return_gamma(*arguments):
        return arguments[6]

    for gamma, expected in (None, 0.9), (0.5, 0.5), (None, 0.5):
        main.train_policy_value_networks(
            main.env, actor, critic, return_gamma, 1, gamma, callbacks=callbacks
        )
        assert gammas[-1] == pytest.approx(expected) == main.get_gamma(critic)


def test_recipe_and_seed_can_change_between_runs(monkeypatch):
    monkeypatch.setattr(main, "DEFAULT", replace(main.DEFAULT))
    main.DEFAULT.policy_rate = 0.25
    first, same, other = [main.new_networks(seed)[0] for seed in (1, 1, np.int64(2))]
    assert first.optimizer.learning_rate.numpy() == 0.25
    assert np.array_equal(first.get_weights()[0], same.get_weights()[0])
    assert not np.array_equal(first.get_weights()[0], other.get_weights()[0])
    with pytest.raises(AttributeError):
        main.DEFAULT.policy_rat = 0.25


def test_settings_accept_other_types():
    edits = {
        r"value_rate: float = .*": "value_rate: float = 0",
        "record = None": "record = False",
        r"file_policy = .*": "file_policy = Path('mine/actor.keras')",
        r"file_rewards = .*": "file_rewards = Path('mine') / 'r.npy'",
        r"(?m)^seed = 0": "seed = np.int64(3)",
    }
    run = run_script(MAIN, "--episodes 1", SHORT_EPISODES | edits, SCORES)
    assert np.load("mine/r.npy").tolist() == run.rewards
    assert Path("mine/actor.keras").exists()
    assert run.value_network.get_weights()[-1] == 1


def test_lectures_training_call(capsys):
    policy, value = main.new_networks(0)
    *networks, rewards = main.train_policy_value_networks(
        main.env,
        policy,
        value,
        main.updater,
        n_episodes=2,
        gamma=0.99,
        max_episode_steps=5,
        plot=False,
        print_=True,
    )
    assert rewards == [5, 5] and "Episode 2/2" in capsys.readouterr().out
    assert networks == [policy, value] and value.optimizer.iterations.numpy() == 10


def test_training_and_saving_work_in_a_thread():
    def train_and_save():
        run = main.train_policy_value_networks(
            main.env, *main.new_networks(0), main.updater, 2, seed=0
        )
        main.save_run(*run)

    with ThreadPoolExecutor() as pool:
        pool.submit(train_and_save).result()
    assert np.load("rewards.npy").tolist() == SEED_0_REWARDS[:2]


def test_recipe_defaults_do_not_affect_as_printed():
    edits = {r"(?m)^(    \w+: (bool|float)) = [^,\n]*$": r"\1 = 0.25"}
    run = run_script(MAIN, "--as-printed", edits, "def new_networks(")
    assert set(astuple(run.DEFAULT)) == {0.25}
    assert astuple(run.PRINTED) == astuple(main.PRINTED)
    assert run.policy_network.optimizer.learning_rate.numpy() == pytest.approx(0.001)


def test_source_uses_no_private_library_name():
    for path in [*ROOT.glob("*.py"), *ROOT.glob("figures/*.py")]:
        code = "".join(read_cells(path, {})).replace("self._fig", "")  # Our own
        assert not re.search(r"\._[a-z]|tensorflow\.python|keras\.src", code)
