"""Both scripts as users run them: flags, Ctrl-C and notebooks."""

import io
import json
import os
import runpy
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import matplotlib.pyplot as plt
import numpy as np
import pytest
from conftest import (
    MAIN,
    PLOT_FILES,
    Q_LEARNING,
    ROOT,
    RUN_FILES,
    SEED_0_REWARDS,
    SHORT_EPISODES,
    TRAINING,
    assert_refused,
    both_scripts,
    make_callback,
    posix_only,
    read_files,
    run_script,
    wait_for_exit,
)
from matplotlib.backends.backend_agg import FigureCanvasAgg

import animation
import main
import q_learning


def test_process_is_quiet_and_ignores_keras_config_and_later_edits(
    start_python, tmp_path_factory
):
    """keras.json selects another backend, and the file is edited after the launch."""
    home = tmp_path_factory.mktemp("home")
    (home / "keras.json").write_text('{"backend": "jax", "floatx": "float64"}')
    source = (ROOT / MAIN).read_text("utf-8")
    edited = source.replace("policy_loss = -", "policy_loss = +")
    (home / "main.txt").write_text(edited, "utf-8")
    overwrite = "Path(__file__).with_suffix('.txt').replace(__file__); MAIN ="
    (home / MAIN).write_text(source.replace("MAIN =", overwrite), "utf-8")

    variables = {"KERAS_HOME": str(home), "KERAS_BACKEND": "torch"}
    process = start_python(home / MAIN, "--episodes", 4, **variables)
    output, errors = wait_for_exit(process)
    assert (process.returncode, errors) == (0, "")
    assert (home / MAIN).read_text("utf-8") == edited != source
    assert set(read_files()) == RUN_FILES | PLOT_FILES
    assert all(name in output for name in RUN_FILES | PLOT_FILES)
    assert output.count("The plots are not shown") == 1
    assert output.count("Estimating Monte Carlo returns") == 1
    assert np.load("rewards.npy").tolist() == SEED_0_REWARDS


@both_scripts
def test_import_has_no_output_even_if_a_gpu_is_in_use(script, monkeypatch, capsys):
    set_devices = Mock(side_effect=RuntimeError)
    monkeypatch.setattr("tensorflow.config.set_visible_devices", set_devices)
    assert "updater" in runpy.run_path(ROOT / script)
    assert capsys.readouterr() == ("", "") and not os.listdir()


@both_scripts
def test_no_save_writes_nothing(script):
    assert run_script(script, "--episodes 1 --no-save", SHORT_EPISODES).error is None
    assert not os.listdir()


@both_scripts
@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--episodes 0", "--episodes must be at least 1, got 0"),
        ("--episodes ten", "episodes"),
        ("--gamma 1", "--gamma must be in [0, 1), got 1.0"),
        ("--gamma -0.1", "gamma"),
        ("--gamma nan", "gamma"),
        ("--seed -1", "seed"),
        ("--seed 4294967296", "seed"),
        ("--speed 3", "--speed"),
        ("--visualize", "backend, agg,"),
        ("--record run.mp4", ".gif, got 'run.mp4'"),
        ("--no-retrain --as-printed", "--as-printed"),
        ("--no-retrain --episodes 5", "--episodes"),
        ("--no-retrain --gamma 0.9", "--gamma"),
        ("--no-retrain --eager", "--eager"),
    ],
)
def test_invalid_flags_are_refused(script, flags, cause):
    assert_refused(run_script(script, flags), cause)
    assert not os.listdir()


def make_interrupter(episode_count):
    """Return a callback that sends Ctrl-C once episode_count episodes have ended."""
    endings = []

    def on_action(*_):
        if len(endings) == episode_count:
            raise KeyboardInterrupt

    return make_callback(
        on_action=on_action, on_episode_end=lambda *_: endings.append(None)
    )


@pytest.mark.parametrize(
    "script, episode_count, scores",
    [
        (MAIN, 1, "Greedy policy"),
        (MAIN, 0, "Greedy policy"),
        (Q_LEARNING, 1, "Best network"),
    ],
)
def test_ctrl_c_shows_results_and_saves_nothing(
    monkeypatch, saved_files, script, episode_count, scores
):
    monkeypatch.setattr(animation.GifRecorder, "STRIDE", 50)
    callback = make_interrupter(episode_count)
    run = run_script(script, "--record run.gif --gamma 0.5", callback=callback)
    assert run.error is None and scores in run.output and plt.get_fignums()
    assert len(run.rewards) == episode_count and read_files() == saved_files


def set_terminal_input(monkeypatch, text):
    stdin = io.StringIO(text)
    stdin.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", stdin)


@pytest.mark.parametrize("script, name", [(MAIN, "rewards"), (Q_LEARNING, "q_rewards")])
def test_yes_after_ctrl_c_saves_the_run_and_recording(monkeypatch, script, name):
    monkeypatch.setattr(animation.GifRecorder, "STRIDE", 50)
    set_terminal_input(monkeypatch, " Yes\n")
    flags = "--record run.gif --gamma 0.5"
    run = run_script(script, flags, callback=make_interrupter(2))
    assert run.output.count("[y/N]") == 1 and Path("run.gif").exists()
    assert np.load(f"{name}.npy").tolist() == run.rewards and len(run.rewards) == 2
    assert list(Path("figures").glob("*.png"))
    if script == Q_LEARNING:  # The training since the last evaluation is kept.
        assert [result.games for result in q_learning.load_table()] == [0, 2]
        assert Path("q_checkpoints/games_002.keras").exists()


@posix_only
def test_second_ctrl_c_after_yes_still_saves_q_learning(monkeypatch):
    set_terminal_input(monkeypatch, "y\n")
    run_rollouts = animation.run_rollouts

    def interrupt_after_answer(*arguments):
        if sys.stdin.tell():
            signal.raise_signal(signal.SIGINT)
        return run_rollouts(*arguments)

    monkeypatch.setattr(animation, "run_rollouts", interrupt_after_answer)
    with pytest.raises(KeyboardInterrupt):
        run_script(Q_LEARNING, callback=make_interrupter(2))
    assert [result.games for result in q_learning.load_table()] == [0, 2]


@pytest.mark.parametrize("text", ["\n", "no\n", ""], ids=["Enter", "no", "Ctrl-D"])
def test_confirm_save_rejects_other_input(monkeypatch, text):
    set_terminal_input(monkeypatch, text)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert not main.confirm_save([17.0], would_write=True)
    assert sys.stdin.read() == ""


@pytest.mark.parametrize("flags, episode_count", [("--no-save", 1), ("", 0)])
def test_no_prompt_with_nothing_to_save(monkeypatch, flags, episode_count):
    set_terminal_input(monkeypatch, "y\n")
    callback = make_interrupter(episode_count)
    run = run_script(MAIN, flags, SHORT_EPISODES, TRAINING, callback)
    assert "[y/N]" not in run.output and not read_files()


def test_rerun_after_ctrl_c_is_saved():
    callback = make_interrupter(1)
    run = run_script(MAIN, "--episodes 2", SHORT_EPISODES, TRAINING, callback)
    assert not read_files()
    del callback.on_action
    run.run_cells(*run.cells[run.find_cell(TRAINING) :])
    assert set(read_files()) == RUN_FILES | PLOT_FILES


@pytest.mark.parametrize(
    "modules, backend, advice",
    [
        ([], "module://backend_interagg", "MPLBACKEND=TkAgg"),
        (["ipykernel", "spyder_kernels"], "inline", "%matplotlib tk"),
    ],
    ids=["PyCharm", "Spyder"],
)
def test_visualize_error_names_the_editors_backend(
    monkeypatch, modules, backend, advice
):
    backend_module = SimpleNamespace(FigureCanvas=FigureCanvasAgg)
    for name in ["backend_interagg", *modules]:
        monkeypatch.setitem(sys.modules, name, backend_module)
    monkeypatch.setattr(plt, "get_backend", lambda: backend)
    run = run_script(MAIN, "--visualize")
    assert_refused(run, backend)
    assert advice in run.error


def test_each_notebook_section_shows_its_result(start_python):
    source = (ROOT / MAIN).read_text("utf-8")
    source = source.replace("n_episodes = 300", "n_episodes = 1")
    source = source.replace("visualize = False", "visualize = True")
    stride = "import animation; animation.GifRecorder.STRIDE = 30"
    Path(MAIN).write_text(source.replace("import animation", stride), "utf-8")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    arguments = "-m", "jupytext", "--to", "notebook", "--execute", MAIN
    process = start_python(*arguments, PATH=path)
    assert process.wait() == 0, process.stderr.read()
    cells = json.loads(Path("main.ipynb").read_text("utf-8"))["cells"]
    prose = [cell for cell in cells if cell["cell_type"] == "markdown"]
    assert any("$$" in "".join(cell["source"]) for cell in prose)
    outputs = [json.dumps(cell["outputs"]) for cell in cells if cell.get("outputs")]
    expected = ["Action space", "Weights", "TD error", "image/gif", "Greedy"]
    expected += 3 * ["image/png"] + ["Saved"]
    for text, output in zip(expected, outputs, strict=True):
        assert text in output and "stderr" not in output
