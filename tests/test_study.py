"""The scripts in figures/ measure what they say that they measure."""

import re
from pathlib import Path

import answers
import benchmark
import experiment
import numpy as np
import pytest
import reference
import study
from conftest import make_cart_pole
from experiment import Experiment, Run
from homework import scale_reward

import main


def test_bias_of_a_critic_that_is_100_too_high(monkeypatch):
    monkeypatch.setattr(main, "gamma", 0)  # Every return is 1.
    actor, critic = main.new_networks(0)
    critic.set_weights([0 * w for w in critic.get_weights()[:-1]] + [np.array([1.01])])
    assert study.estimate_bias(main.env, actor, critic) == pytest.approx(100)


def test_bias_follows_the_reward():
    """A critic near 0 is wrong by the whole return of a random policy."""
    networks = main.new_networks(0)
    envs = [scale_reward(make_cart_pole(), factor) for factor in (1000, 10_000)]
    small, large = [study.estimate_bias(env, *networks) for env in envs]
    assert -20_000 < small < -10_000 and large == pytest.approx(10 * small, rel=0.01)


def test_run_ignores_the_as_printed_setting():
    edits = {"as_printed = False": "as_printed = True"}
    run = Run(Experiment(1, main.Recipe(policy_rate=0.5), edits=edits), 0)
    assert run.actor.optimizer.learning_rate.numpy() == 0.5


def test_success_criteria_on_the_lectures_log():
    rewards = np.loadtxt(study.FIGURES / "lecture_rewards.csv", delimiter=",")[:, 1]
    assert experiment.count_episodes_to_threshold(rewards, 20) == 244
    assert experiment.count_episodes_to_threshold(rewards, 100) == np.inf
    assert experiment.ends_above_threshold(rewards)
    assert not experiment.ends_above_threshold(rewards[:250])


def test_every_experiments_edits_apply_to_its_script():
    variants = list(benchmark.EDITS.values())
    for _, topic_variants in answers.TOPICS.values():
        variants += topic_variants.values()
    for variant in variants:
        assert callable(variant.load_script().updater)
    with pytest.raises(ValueError, match="does not contain"):
        Experiment(1, edits={"no such code": ""}).load_script()


def test_workers_train_each_recipe(monkeypatch, capsys):
    variants = {name: study.VARIANTS[name] for name in study.CURVE_COLORS}
    monkeypatch.setattr(study, "VARIANTS", variants)
    flags = "--seeds 1 --episodes 6 --workers 1 --output-dir ."
    monkeypatch.setattr("sys.argv", ["study.py", *flags.split()])
    study.run_study()
    weights = [network.get_weights() for network in main.new_networks(100)]
    *_, rewards = reference.train_networks(make_cart_pole(), *weights, 0.99, 100, 6)
    default, printed = re.findall(r"seed 100: .* (\d+)", capsys.readouterr().out)
    assert int(default) == round(np.mean(rewards)) != int(printed)
    names = {path.name for path in Path().iterdir()}
    assert names == {"learning_curves.png", "ablation.png"}


def test_table_and_plots_summarize_the_results(capsys):
    def make_result(short_count, bias):
        lengths = short_count * [100] + (100 - short_count) * [500]
        return study.Result(lengths, bias, -2 * bias)

    results = {
        "Default": [make_result(11, 3), make_result(21, 4), make_result(90, 9)],
        "As printed": 3 * [make_result(100, 50)],
    }
    study.print_table(results)
    (row,) = re.findall(r"(?m)^Default(.*)", capsys.readouterr().out)
    assert list(map(float, row.split())) == [3, 2, 2, 40, 21 * 100 + 19 * 500, 4, 8]
    default, printed, _ = study.plot_curves(results).axes[0].lines
    assert default.get_xydata()[30].tolist() == [31, 300]
    assert set(printed.get_ydata()) == {100}
    axes = study.plot_ablation(results).axes
    widths = [[bar.get_width() for bar in ax.patches] for ax in axes]
    assert widths == [pytest.approx([200 / 3, 0]), [40, 0], [4, 50]]
