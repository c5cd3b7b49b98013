import ast
import gc
import io
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest

os.environ["MPLBACKEND"] = "agg"  # No test opens a window on the user's display.
signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.

import main  # Before Keras, since it configures TensorFlow

# isort: split
import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np

ROOT = Path(__file__).resolve().parent.parent
MAIN = "main.py"
Q_LEARNING = "q_learning.py"
SEED_0_REWARDS = [15, 12, 19, 16]  # The default run's first episodes
RUN_FILES = {"policy_network.keras", "value_network.keras", "rewards.npy"}
PLOT_FILES = {"figures/rewards.png", "figures/policy.png", "figures/value.png"}
# Code that the README names, by which tests find a cell or a line to edit
ENV = r"env = gym\.make\(.*"
CALLBACKS = r"(?m)^ +callbacks\b.* = \[.*"
TRAINING = "if retrain:"
SCORES = "Greedy policy:"
SHORT_EPISODES = {ENV: "env = gym.make('CartPole-v1', max_episode_steps=5)"}
TIMES_TEN = "env = gym.wrappers.TransformReward(env, lambda r: 10 * r)"
OBSERVATION_NOISE = """
class Noisy(gym.ObservationWrapper):
    def observation(self, obs):
        return obs + np.random.normal(0, 0.02, 4)

env = Noisy(env)
"""
both_scripts = pytest.mark.parametrize("script", [MAIN, Q_LEARNING])
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


def pytest_collection_finish():
    """Stop the garbage collector from scanning all of TensorFlow each time."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    """Run each test in an empty directory, and drop its figures and traces."""
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")
    main.unchecked_traces.clear()


def read_files():
    """Return the contents of every file under the current directory."""
    return {p.as_posix(): p.read_bytes() for p in Path().rglob("*") if p.is_file()}


@pytest.fixture
def saved_files(tmp_path):
    """Each script's run of 3 episodes, as commit ccf9e5a saved it on Keras 3.13."""
    shutil.copytree(ROOT / "tests/format1", tmp_path, dirs_exist_ok=True)
    return read_files()


def make_cart_pole(**options):
    return gym.make("CartPole-v1", **options)


def make_callback(**methods):
    """Return a Callback with these functions as its methods."""
    callback = main.Callback()
    vars(callback).update(methods)
    return callback


def skip_update(*arguments):
    """An updater that changes nothing, and so is fast to trace."""
    return 0.0


def assert_same_weights(first, second, tolerance=0):
    for a, b in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance)


def read_cells(name, edits):
    """Return a script's cells after these edits, given as {pattern: replacement}.

    Comments and layout are dropped first, so that no test can depend on them.
    """
    cells = re.split(r"(?m)^# %%.*", (ROOT / name).read_text("utf-8"))
    source = "\n\f".join(ast.unparse(ast.parse(cell)) for cell in cells)
    for pattern, replacement in edits.items():
        source, count = re.subn(pattern, replacement, source)
        assert count, pattern
    return source.split("\f")


class CapturedOutput(io.StringIO):
    """A stdout that is a terminal whenever stdin is."""

    def isatty(self):
        return sys.stdin.isatty()


class Notebook:
    """A script that runs one cell at a time. Its variables are attributes."""

    def __init__(self, name, edits):
        self.cells = read_cells(name, edits)
        self.variables = {"__name__": "__main__", "__file__": str(ROOT / name)}

    def __getattr__(self, name):
        return self.variables[name]

    def find_cell(self, code):
        (index,) = [i for i, cell in enumerate(self.cells) if code in cell]
        return index

    def run_cells(self, *cells):
        """Run some cells. Keep their `output`, and their `error` if they exit."""
        stdout, stderr = CapturedOutput(), io.StringIO()
        self.error = None
        try:
            with redirect_stdout(stdout), redirect_stderr(stderr):
                for cell in cells:
                    exec(cell, self.variables)
                    if "programs" in self.variables:  # Compile once for all the tests.
                        self.variables["programs"] = main.programs
        except SystemExit as exit_request:
            self.error = exit_request.code
            assert self.error
            if isinstance(self.error, int):  # From argparse
                self.error = stderr.getvalue().splitlines()[-1]
        self.output = stdout.getvalue()
        return self

    def run_cell_with(self, code):
        return self.run_cells(self.cells[self.find_cell(code)])


def run_script(name, flags="", edits=None, through=None, callback=None):
    """Run an edited script here, through the cell that contains `through`."""
    edits = dict(edits or {})
    if callback:
        edits[CALLBACKS] = r"\g<0> + [test_callback]"
    notebook = Notebook(name, edits)
    notebook.variables["test_callback"] = callback
    end = notebook.find_cell(through) + 1 if through else None
    with patch("sys.argv", [name, *flags.split()]):
        return notebook.run_cells(*notebook.cells[:end])


@pytest.fixture(scope="session")
def default_run():
    """`python main.py`, stopped after 35 episodes."""
    stop = make_callback(on_episode_end=lambda rewards, _: len(rewards) == 35)
    return run_script(MAIN, "--no-save", through=SCORES, callback=stop)


def assert_refused(run, cause):
    """Assert that the script exited before training, with one line that has `cause`."""
    assert cause in run.error and "\n" not in run.error
    assert "Episode" not in run.output


@pytest.fixture
def start_python():
    """Start Python in a new process, with no display unless one is given."""
    processes = []

    def start(*arguments, **variables):
        removed = "DISPLAY", "WAYLAND_DISPLAY", "MPLBACKEND", "TF_"
        env = {k: v for k, v in os.environ.items() if not k.startswith(removed)}
        env |= {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}
        if sys.platform != "linux":
            env["MPLBACKEND"] = "agg"
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, *map(str, arguments)]
        processes.append(subprocess.Popen(command, env=env | variables, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def wait_for_line(process, prefix):
    next(line for line in process.stdout if line.startswith(prefix))


def wait_for_exit(process):
    """Return a process's stdout and stderr."""
    return process.communicate(timeout=180)
