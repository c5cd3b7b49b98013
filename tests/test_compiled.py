"""A compiled function gives the plain function's result, or raises."""

from collections import deque

import keras
import numpy as np
import pytest
import tensorflow as tf
from conftest import (
    MAIN,
    SHORT_EPISODES,
    TRAINING,
    assert_same_weights,
    make_callback,
    make_cart_pole,
    read_files,
    run_script,
)

import main

weight = 1.0
log = {}  # It shares a name with tf.math.log, which must not raise.
raises_stale = pytest.raises(RuntimeError, match="Python state.*tf.Variable.*--eager")


def call_repeatedly(function, change=lambda step: None, count=300):
    fast = main.compiled(function)
    for step in range(count):
        result = fast(1.0)
        change(step)
    return result


def train_networks(networks, updater=main.updater, on_episode_end=None, **options):
    callbacks = [make_callback(on_episode_end=on_episode_end)] if on_episode_end else []
    env = make_cart_pole(max_episode_steps=3)
    return main.train_policy_value_networks(
        env, *networks, updater, 3, seed=0, callbacks=callbacks, **options
    )


def test_argument_may_change_shape_or_dtype():
    fast = main.compiled(lambda first, second: tf.cast(second, tf.float32) * first)
    for second in np.ones(2), np.ones(3), np.ones((3, 1)), np.arange(3), 1, [0.5]:
        np.testing.assert_array_equal(fast(2.0, second), 2.0 * np.array(second))


def test_array_mutated_in_place_is_read_again():
    fast = main.compiled(tf.reduce_sum)
    array = np.zeros(4, np.float32)
    assert fast(array) == 0
    array[0] = 3
    assert fast(array) == 3


def test_keyword_arguments():
    fast = main.compiled(lambda a, b=0.0, c=0.0: 100 * a + 10 * b + c)
    assert fast(1.0, c=2.0) == 102 and fast(1.0, b=2.0) == 120
    assert fast(c=1.0, a=2.0, b=3.0) == 231


def test_each_network_argument_uses_its_own_weights():
    predict = main.compiled(main.predict_single)
    state = np.float32([0, 0, 0.1, 0])
    critics = [main.new_networks(seed)[1] for seed in (1, 2)]
    values = [predict(critic, state)[0] for critic in critics]
    expected = [critic(state[None]).numpy().item() for critic in critics]
    assert values == pytest.approx(expected, abs=1e-5) and values[0] != values[1]


@pytest.mark.parametrize("bool_type", [bool, np.bool])
def test_if_may_test_a_bool(bool_type):
    fast = main.compiled(lambda x, terminated: 0 * x if terminated else x)
    assert [fast(2.0, bool_type(flag)) for flag in (0, 1, 0, 1)] == [2, 0, 2, 0]


def test_outputs_keep_their_structure():
    pair = main.compiled(lambda x: (tf.square(x), tf.abs(x)))(-3.0)
    assert pair == (9, 3) and isinstance(pair[1], np.floating)
    mapping = main.compiled(lambda x: {"td": x, "none": None, "loss": x * x})(-3.0)
    assert list(mapping.items()) == [("td", -3), ("none", None), ("loss", 9)]
    assert main.compiled(lambda x: None)(1.0) is None


def multiply_by_weight(x):
    return weight * x


@pytest.mark.parametrize(
    "function", [multiply_by_weight, tf.function(multiply_by_weight)]
)
def test_changing_global_raises_in_a_custom_loop(monkeypatch, function):
    with raises_stale:
        call_repeatedly(function, lambda n: monkeypatch.setitem(globals(), "weight", n))


def test_gradient_through_nested_function_and_cond_does_not_raise():
    _, critic = main.new_networks(0)
    predict = tf.function(lambda x: critic(x * tf.ones((1, 4))))

    def function(x):
        with tf.GradientTape() as tape:
            value = tf.cond(x > 0, lambda: predict(x), lambda: -predict(x)) + predict(x)
        return tape.gradient(value, critic.trainable_variables)[-1][0]

    assert call_repeatedly(function) == pytest.approx(200)


def test_updater_decorated_with_tf_function_does_not_raise():
    *_, rewards = train_networks(main.new_networks(0), tf.function(main.updater))
    assert rewards == [3, 3, 3]


def test_numpy_random_raises():
    with raises_stale:
        call_repeatedly(lambda x: x + np.random.normal())


def test_counter_raises_although_the_graph_is_the_same():
    class Accumulator:
        def __init__(self):
            self.count = 0

        def update(self, x):
            self.count += 1
            return x if self.count % 50 == 0 else 0 * x

    with raises_stale:
        call_repeatedly(Accumulator().update)


def test_replaced_variable_raises():
    variables = [tf.Variable(0.0)]

    def replace_variable(step):
        variables[0] = tf.Variable(1.0)

    with raises_stale:
        call_repeatedly(lambda x: x + variables[0], replace_variable)


def test_late_change_in_a_custom_loop_is_not_saved():
    config = {"bonus": 0}
    call_repeatedly(
        lambda x: x + config["bonus"], lambda n: config.update(bonus=n > 290)
    )
    with raises_stale:
        main.save_run(*main.new_networks(0), [1.0])
    assert not read_files()


def test_variable_and_unrelated_state_do_not_raise():
    bonus = tf.Variable(0.0)

    def change_state(step):
        bonus.assign(step)
        log[step] = step

    assert call_repeatedly(lambda x: tf.math.log(x) + bonus, change_state) == 298


def test_control_flow_and_large_constants_do_not_raise():
    table = tf.ones(1000)

    def function(x):
        x = tf.cond(x > 0, lambda: x + 1, lambda: x - 1)
        x = tf.cond(x > 5, lambda: tf.cond(x > 9, lambda: x, lambda: -x), lambda: 2 * x)
        (x,) = tf.while_loop(lambda x: x < 10, lambda x: [2 * x], [x])
        return x + tf.reduce_sum(table * np.ones(1000, np.float32))

    assert call_repeatedly(function) == 1016


def test_dict_changed_in_the_last_episode_raises_before_saving():
    edits = SHORT_EPISODES | {
        "policy_loss = ": "policy_loss = test_callback.config['weight'] * "
    }
    callback = make_callback(
        on_episode_end=lambda rewards, _: callback.config.update(
            weight=len(rewards) // 2
        )
    )
    callback.config = {"weight": 0}
    with raises_stale:
        run_script(MAIN, "--episodes 3", edits, TRAINING, callback)
    assert not read_files()


def test_n_step_buffer_raises():
    buffer = deque()

    def updater(*arguments):
        buffer.append(arguments)
        return main.updater(*buffer.popleft()) if len(buffer) == 4 else 0.0

    with raises_stale:
        train_networks(main.new_networks(0), updater)


def test_changed_trainable_raises():
    actor, critic = main.new_networks(0)
    actor.trainable = False
    with raises_stale:
        train_networks([actor, critic], main.updater, lambda *_: unfreeze(actor))


def unfreeze(network):
    network.trainable = True


def test_new_optimizer_raises():
    actor, critic = main.new_networks(0)
    optimizer = keras.optimizers.Adam(0.003, epsilon=0.2, amsgrad=True)
    with raises_stale:
        train_networks(
            [actor, critic], main.updater, lambda *_: actor.compile(optimizer)
        )


def test_variable_and_uncompiled_updater_match_eager(monkeypatch):
    def train_with_decay(use_variable, **options):
        variable = tf.Variable(1.0)
        config = {"scale": variable if use_variable else 1.0}
        inner = main.updater if options.get("compile_updater", True) else fast

        def updater(actor, critic, state, action, state_next, reward, *rest):
            reward *= config["scale"]
            return inner(actor, critic, state, action, state_next, reward, *rest)

        def halve_scale(rewards, terminated):
            variable.assign(variable / 2)
            config["scale"] = variable if use_variable else float(variable.numpy())

        return train_networks(main.new_networks(0), updater, halve_scale, **options)[1]

    fast = main.compiled(main.updater)
    critics = [train_with_decay(True), train_with_decay(False, compile_updater=False)]
    monkeypatch.setattr(main, "eager", True)
    expected = train_with_decay(False)
    for critic in critics:
        assert_same_weights(critic, expected, 2e-5)


def test_tf_random_follows_the_seed():
    def draw_samples(seed):
        keras.utils.set_random_seed(seed)
        fast = main.compiled(lambda x: x + tf.random.normal(()))
        return [fast(0.0) for _ in range(300)]

    samples = draw_samples(1)
    assert samples == draw_samples(1) != draw_samples(2)
    assert np.std(samples) == pytest.approx(1, abs=0.2)


def test_program_is_reused_only_for_the_same_graph():
    options = {"bonus": 1.0}

    def function(x):
        return x + options["bonus"]

    assert main.compiled(function)(1.0) == 2
    program_count = len(main.programs)
    assert main.compiled(function)(2.0) == 3 and len(main.programs) == program_count
    options["bonus"] = 5.0
    assert main.compiled(function)(2.0) == 7


def test_swapped_cond_branches_are_another_program():
    branches = [lambda: tf.constant(1e-7), lambda: tf.constant(1e-8)]
    for first, second in branches, branches[::-1]:
        fast = main.compiled(lambda x, a=first, b=second: tf.cond(x > 0, a, b))
        assert fast(1.0) == first().numpy()


def test_constant_whose_bytes_resemble_a_name_is_another_program():
    for constant in [175.0, 1.0], [175.5, 1.0]:  # The third byte of each is "/".
        assert main.compiled(lambda x, c=constant: x * c)(1.0).tolist() == constant


def test_new_networks_need_no_new_program():
    program_counts = []
    for seed in 1, 2, 3:
        train_networks(main.new_networks(seed))
        program_counts.append(len(main.programs))
    assert program_counts[1] == program_counts[2]


@pytest.mark.parametrize(
    "function, argument",
    [
        (tf.print, 1.0),
        (lambda x: x.numpy(), 1.0),
        (lambda x: x if x > 0 else -x, 1.0),
        (float, 1.0),
        (np.square, 1.0),
        (lambda x: f"{x:.2f}", 1.0),
        (lambda x: tf.ones(()) * x, 0),
        (len, {"key": 1}),
    ],
    ids=["print", "numpy", "if", "float", "ufunc", "format", "int", "dict"],
)
def test_tracing_error_names_eager(function, argument):
    with pytest.raises(Exception) as caught:
        main.compiled(lambda x: function(x))(argument)
    assert "--eager" in caught.value.__notes__[-1]


@pytest.mark.parametrize(
    "function", [lambda x: {}["key"], lambda x: tf.ones(2) + tf.ones(3) * x]
)
def test_ordinary_error_has_no_note(function):
    with pytest.raises((KeyError, ValueError)) as caught:
        main.compiled(function)(1.0)
    assert not hasattr(caught.value, "__notes__")
