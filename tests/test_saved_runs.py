"""Saving is all or nothing, and every released format reloads."""

import os
import shutil
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
from conftest import (
    ENV,
    MAIN,
    PLOT_FILES,
    Q_LEARNING,
    ROOT,
    RUN_FILES,
    SCORES,
    SHORT_EPISODES,
    TRAINING,
    assert_refused,
    both_scripts,
    posix_only,
    read_files,
    run_script,
)

import main
import q_learning

Q_PLOT = "figures/q_learning.png"
NORMALIZED = {
    ENV: r"\g<0>; env = gym.wrappers.NormalizeObservation(env)"
    "; env = gym.wrappers.NormalizeReward(env)"
}


def test_format_1_reloads(saved_files):
    run = run_script(MAIN, "--no-retrain", through=TRAINING)
    assert run.rewards == np.load("rewards.npy").tolist() and len(run.rewards) == 3
    assert main.evaluate(main.greedy(run.policy_network), main.env, 0, 5).mean() > 400
    assert run.get_gamma(run.value_network) == 0.99
    run = run_script(Q_LEARNING, "--no-retrain --no-save")
    assert [vars(result) for result in run.table] == [
        {"games": 0, "mean": 10.82, "sd": 1.97, "completed": 0},
        {"games": 3, "mean": 9.48, "sd": 0.7, "completed": 0},
    ]
    assert len(run.rewards) == 3 and read_files() == saved_files


def test_format_2_reloads_with_its_gamma():
    """Commit 95dc644 saved these on Keras 3.13, which every later Keras can read."""
    shutil.copytree(ROOT / "tests/format2", ".", dirs_exist_ok=True)
    run = run_script(MAIN, "--no-retrain --no-save")
    assert run.rewards == [17, 41, 21]
    assert run.value_network.optimizer.iterations.numpy() == 79
    (ax,) = run.plots["value"].axes
    assert ax.get_title().endswith("γ = 0.9")
    assert 1 < ax.lines[1].get_ydata().max() < 10 <= ax.get_ylim()[1] < 20
    assert run.gamma == 0.99  # The setting is unchanged for the next training.
    run = run_script(Q_LEARNING, "--no-retrain --no-save")
    assert run.rewards == [35, 19, 24] and "Best network     11.26" in run.output
    assert [result.mean for result in run.table] == [11.53, 9.38]


def test_format_2_trains_further():
    shutil.copytree(ROOT / "tests/format2", ".", dirs_exist_ok=True)
    actor, critic, _ = main.load_run()
    bias = critic.get_weights()[-1]
    main.train_policy_value_networks(main.env, actor, critic, main.updater, 1, None, 3)
    assert critic.optimizer.iterations.numpy() == 79 + 3
    assert 0 < abs(critic.get_weights()[-1] - bias) < 0.1


def test_lectures_files_reload():
    heads = ("policy", 2, "categorical_crossentropy"), ("value", 1, "mse")
    for name, units, loss in heads:
        layers = keras.layers.Dense(32, "relu"), keras.layers.Dense(units)
        model = keras.Sequential([keras.Input((4,)), *layers])
        model.compile(keras.optimizers.Adam(), loss)
        model.optimizer.build(model.trainable_variables)
        model.save(f"{name}_network.keras")
    np.save("rewards.npy", [21.0, 20.0])
    assert run_script(MAIN, "--no-retrain", through=TRAINING).rewards == [21, 20]


@both_scripts
def test_output_dir_is_used_for_saving_and_reloading(script):
    run = run_script(script, "--episodes 2 --gamma 0.5 --output-dir runs/a")
    assert all(name.startswith("runs/a/") for name in read_files())
    assert list(Path("runs/a/figures").glob("*.png"))
    reloaded = run_script(script, "--no-retrain --output-dir runs/a", through=TRAINING)
    assert reloaded.rewards == run.rewards


def test_reload_restores_normalization_statistics():
    run = run_script(MAIN, "--episodes 3", NORMALIZED, SCORES)
    reloaded = run_script(MAIN, "--no-retrain", NORMALIZED, SCORES)
    assert reloaded.output.splitlines()[-2:] == run.output.splitlines()[-2:]
    for name in "obs_rms", "return_rms":
        statistics = [vars(x.env.get_wrapper_attr(name)) for x in (run, reloaded)]
        np.testing.assert_equal(*statistics)


@both_scripts
def test_mismatched_normalization_is_refused(saved_files, script):
    assert_refused(run_script(script, "--no-retrain", NORMALIZED), "obs_rms")
    assert read_files() == saved_files
    run_script(script, "--episodes 1", SHORT_EPISODES | NORMALIZED, TRAINING)
    assert_refused(run_script(script, "--no-retrain"), "normalization.npz")
    assert run_script(script, "--no-retrain", NORMALIZED, TRAINING).error is None


def test_save_run_deletes_only_outdated_statistics(monkeypatch):
    before = create_old_plots()
    Path("normalization.npz").write_text("from an earlier run")
    monkeypatch.setattr(main, "file_policy", "actor.keras")
    main.save_run(*main.new_networks(0), [17.0])
    expected = {*before, *RUN_FILES, "actor.keras"} - {"policy_network.keras"}
    assert set(read_files()) == expected


@pytest.mark.parametrize(
    "script, name",
    [
        (MAIN, "value_network.keras"),
        (MAIN, "rewards.npy"),
        (Q_LEARNING, "q_network.keras"),
        (Q_LEARNING, "q_learning_table.csv"),
    ],
)
def test_missing_or_corrupt_file_is_named(saved_files, script, name):
    Path(name).unlink()
    run = run_script(script, "--no-retrain")
    assert_refused(run, name)
    for contents in b"", saved_files[name][:-9], saved_files["q_rewards.npy"][::-1]:
        Path(name).write_bytes(contents)
        assert_refused(run.run_cell_with(TRAINING), name)
        assert read_files() == saved_files | {name: contents}


def test_unregistered_layer_error_includes_keras_message():
    class Doubling(keras.Layer):
        def call(self, x):
            return 2 * x

    keras.Sequential([keras.Input((4,)), Doubling()]).save("policy_network.keras")
    error = run_script(MAIN, "--no-retrain").error
    assert "Doubling" in error and "register_keras_serializable" in error


def test_table_reloads_as_spreadsheets_save_it(saved_files):
    path = Path("q_learning_table.csv")
    expected = q_learning.load_table()
    text = saved_files[path.name]
    path.write_bytes(b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n") + b",,,\r\n")
    assert q_learning.load_table() == expected
    path.write_bytes(text.upper().replace(b",", b" , "))
    assert q_learning.load_table() == expected
    path.write_bytes(text.replace(b",", b";").replace(b".", b","))
    with pytest.raises(ValueError, match="commas"):
        q_learning.load_table()


NAN_AT_TRUNCATION = """
class NanReward(gym.Wrapper):
    def step(self, action):
        state, reward, terminated, truncated, info = self.env.step(action)
        return state, np.nan if truncated else reward, terminated, truncated, info

env = NanReward(gym.make("CartPole-v1", max_episode_steps=6))
"""


def test_nan_reward_on_the_last_step_saves_nothing(saved_files):
    with pytest.raises(FloatingPointError, match="episode=1, step=6.*reward=nan"):
        run_script(MAIN, "--episodes 1", {ENV: NAN_AT_TRUNCATION})
    assert read_files() == saved_files


def test_q_learning_divergence_saves_nothing(saved_files):
    edits = {r"(learning_rate: float =).*": r"\1 1e38"}
    with pytest.raises(FloatingPointError, match="episode=1"):
        run_script(Q_LEARNING, "--episodes 5", edits)
    assert read_files() == saved_files


@pytest.mark.parametrize(
    "script, name, flags",
    [
        (MAIN, "value_network.keras", ""),
        (MAIN, "figures", ""),
        (MAIN, "figures", "--no-save --record figures/run.gif"),
        (Q_LEARNING, "q_learning_table.csv", ""),
        (Q_LEARNING, "q_checkpoints", ""),
    ],
)
def test_read_only_path_is_refused_before_training(
    monkeypatch, saved_files, script, name, flags
):
    """os.access is mocked, since it is always true for root."""
    Path("figures").mkdir()
    Path("q_checkpoints").mkdir()
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path).name != name)
    assert_refused(run_script(script, flags), name)
    assert read_files() == saved_files


def test_output_dir_that_is_a_file_is_refused(saved_files):
    assert_refused(run_script(MAIN, "--output-dir rewards.npy"), "rewards.npy")


def write_new(path):
    path.write_text("new")


def raise_disk_full(*_, **__):
    raise OSError(28, "No space left on device")


def test_failed_save_replaces_nothing():
    Path("a.npy").write_text("old")
    Path("b.csv").write_text("old")
    before = read_files()
    writers = dict.fromkeys(map(Path, ["a.npy", "new.npy", "b.csv"]), write_new)
    for path in writers:
        with pytest.raises(OSError, match="No space"):
            main.save_files(writers | {path: raise_disk_full})
        assert before.items() <= read_files().items() and "new.npy" not in read_files()
    main.save_files(writers)
    assert read_files() == dict.fromkeys(map(str, writers), b"new")


def create_old_plots():
    Path("figures").mkdir()
    for name in PLOT_FILES | {Q_PLOT}:
        Path(name).write_text("from an earlier run")
    return read_files()


@both_scripts
def test_failed_save_keeps_the_previous_plots(monkeypatch, script):
    before = create_old_plots()
    monkeypatch.setattr(np, "save", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        run_script(script, "--episodes 1", SHORT_EPISODES, TRAINING)
    assert before.items() <= read_files().items()


def test_table_locked_by_a_spreadsheet_replaces_nothing(saved_files, monkeypatch):
    replace = Path.replace

    def replace_unless_table(source, target):
        if target.suffix == ".csv":
            raise PermissionError(target)
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_table)
    with pytest.raises(PermissionError):
        run_script(Q_LEARNING, "--episodes 1")
    assert saved_files.items() <= read_files().items()


@posix_only
@pytest.mark.parametrize("script, plots", [(MAIN, PLOT_FILES), (Q_LEARNING, {Q_PLOT})])
def test_ctrl_c_while_saving_finishes_and_removes_old_plots(monkeypatch, script, plots):
    create_old_plots()
    save = np.save

    def interrupt_and_save(*arguments, **options):
        signal.raise_signal(signal.SIGINT)
        save(*arguments, **options)

    monkeypatch.setattr(np, "save", interrupt_and_save)
    with pytest.raises(KeyboardInterrupt):
        run_script(script, "--episodes 1", SHORT_EPISODES, TRAINING)
    remaining = {name for name in read_files() if "figures" in name}
    assert remaining == (PLOT_FILES | {Q_PLOT}) - plots
    assert [np.load(path).tolist() for path in Path().glob("*.npy")] == [[5]]
