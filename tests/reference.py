"""Independent NumPy implementations of backpropagation, Adam and the training loop."""

import keras
import numpy as np
from matplotlib.colors import to_rgb

INPUT_SIZES = np.array([0.25, 0.5, 0.01, 0.08])
BIAS_SCALE = 100
LEARNING_RATES = 0.003, 0.025  # The actor's and the critic's


def forward(weights, x):
    """Return every layer's output for one input. The last has no activation."""
    layers = [np.asarray(x, dtype=float)]
    for i in range(0, len(weights), 2):
        z = layers[-1] @ weights[i] + weights[i + 1]
        layers.append(z if i == len(weights) - 2 else np.maximum(z, 0))
    return layers


def backward(weights, x, upstream):
    """Return the weights' gradients, given the gradient at the last layer."""
    layers, gradients = forward(weights, x), []
    for i in reversed(range(len(weights) // 2)):
        gradients = [np.outer(layers[i], upstream), upstream, *gradients]
        upstream = (weights[2 * i] @ upstream) * (layers[i] > 0)
    return gradients


def compute_norm(gradients):
    return np.sqrt(sum(np.sum(g**2) for g in gradients))


def clip_gradients(gradients):
    return [g * min(1, 10 / compute_norm(gradients)) for g in gradients]


class Adam:
    """As Keras defines it: epsilon is added before the bias correction."""

    def __init__(self, epsilon, amsgrad=False):
        self.epsilon, self.amsgrad = epsilon, amsgrad
        self.t, self.m, self.v, self.v_max = 0, {}, {}, {}

    def compute_deltas(self, gradients, rate):
        self.t += 1
        rate *= np.sqrt(1 - 0.999**self.t) / (1 - 0.9**self.t)
        for i, g in enumerate(gradients):
            self.m[i] = 0.9 * self.m.get(i, 0) + 0.1 * g
            self.v[i] = 0.999 * self.v.get(i, 0) + 0.001 * g**2
            self.v_max[i] = np.maximum(self.v_max.get(i, 0), self.v[i])
        v = self.v_max if self.amsgrad else self.v
        return [-rate * self.m[i] / (np.sqrt(v[i]) + self.epsilon) for i in self.m]


def make_optimizers(printed=False):
    """Return the actor's optimizer and the critic's."""
    return (Adam(1e-7), Adam(1e-7)) if printed else (Adam(0.2, True), Adam(6, True))


def scale_last(arrays, factor):
    """Multiply the output bias, or its gradient, by factor."""
    return [*arrays[:-1], factor * arrays[-1]]


def compute_gradients(policy, value, transition, gamma, printed=False):
    """Return the TD error, and the actor's and the critic's unclipped gradients."""
    state, action, state_next, reward, terminated = transition
    sizes, bias_scale = (1, 1) if printed else (INPUT_SIZES, BIAS_SCALE)
    x, x_next = state / sizes, state_next / sizes
    value = scale_last(value, bias_scale)
    value_next = 0 if terminated and not printed else forward(value, x_next)[-1]
    delta = reward + gamma * value_next - forward(value, x)[-1]
    odds = np.exp(forward(policy, x)[-1])
    actor = backward(policy, x, -delta * (np.eye(2)[action] - odds / odds.sum()))
    critic = backward(value, x, -2 * delta)
    if printed:  # The residual gradient also flows through V(s').
        through_next = backward(value, x_next, 2 * delta * gamma)
        critic = [a + b for a, b in zip(critic, through_next, strict=True)]
    return delta[0], actor, scale_last(critic, bias_scale)


def with_initial_value(value, gamma):
    """Return an untrained critic's weights as training starts, for a reward of 1."""
    return [*value[:-1], np.array([1 / (1 - gamma) / BIAS_SCALE])]


def train_networks(env, policy, value, gamma, seed, n_episodes):
    """Run the default recipe from these weights. Return new ones, and the rewards."""
    optimizers = make_optimizers()
    value = with_initial_value(value, gamma)
    rewards = []
    env.reset(seed=seed)
    for _ in range(n_episodes):
        state, _ = env.reset()
        rewards.append(0)
        terminated = truncated = False
        while not (terminated or truncated):
            action = env.np_random.choice(2, p=predict_probabilities(policy, state))
            state_next, reward, terminated, truncated, _ = env.step(action)
            transition = state, action, state_next, reward, terminated
            policy, value = apply_update(policy, value, transition, gamma, optimizers)
            rewards[-1] += reward
            state = state_next
    return policy, value, rewards


def apply_update(policy, value, transition, gamma, optimizers):
    """Return both networks' weights after one update by the default recipe."""
    _, actor, critic = compute_gradients(policy, value, transition, gamma)
    actor = optimizers[0].compute_deltas(clip_gradients(actor), LEARNING_RATES[0])
    critic = optimizers[1].compute_deltas(critic, LEARNING_RATES[1])
    policy = list(map(np.add, policy, actor, strict=True))
    value = list(map(np.add, value, critic, strict=True))
    return policy, value


def predict_probabilities(policy, state):
    odds = np.exp(forward(policy, state / INPUT_SIZES)[-1])
    return odds / odds.sum()


def predict_value(value, state):
    return forward(scale_last(value, BIAS_SCALE), state / INPUT_SIZES)[-1][0]


def assert_weights_changed_by(before, after, deltas):
    assert compute_norm(deltas) > 1e-4
    for old, new, delta in zip(before, after, deltas, strict=True):
        rounding = 2 * np.spacing(np.abs(old).max())
        np.testing.assert_allclose(new - old, delta, rtol=5e-3, atol=2e-7 + rounding)


def run_episode(env, policy, gamma=1.0, seed=None, angle=None, max_steps=500):
    """Return the discounted return of one episode in env itself."""
    state, _ = env.reset(seed=seed)
    if angle is not None:
        state = env.unwrapped.state = np.array([0, 0, angle, 0])
    total = 0.0
    for step in range(max_steps):
        state, reward, terminated, _, _ = env.step(policy(state))
        total += gamma**step * reward
        if terminated:
            break
    return total


def make_greedy_policy(network, sizes=INPUT_SIZES):
    weights = network.get_weights()
    return lambda state: int(forward(weights, state / sizes)[-1].argmax())


def make_linear_actor(gains, bias=0):
    """Return an actor whose log-odds of pushing right are gains @ state + bias."""
    network = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, "softmax")])
    network.set_weights([np.c_[np.zeros(4), gains], np.array([0, bias])])
    return network


def stub_actor(states):
    """A deterministic policy that never terminates."""
    return np.eye(2)[(states @ [0.1, 0.5, 10, 2] > 0).astype(int)]


def stub_critic(states):
    return 100 - states[:, 2:3] ** 2


def get_bar_extents(bars):
    """Return the bottom and the top of each bar."""
    y_values = [path.vertices[:, 1] for path in bars.get_paths()]
    return np.array([(y.min(), y.max()) for y in y_values])


def is_drawn(pixels, ax, point, *colors):
    """Return whether an image has one of the colors within a pixel of a data point."""
    x, y = ax.transData.transform(point).astype(int)
    patch = pixels[::-1][y - 1 : y + 2, x - 1 : x + 2, :3] / 255
    distances = [np.abs(patch - to_rgb(color)).max(axis=2).min() for color in colors]
    return min(distances) < 0.08
