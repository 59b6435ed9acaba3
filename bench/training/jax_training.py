"""The whole step is one compiled function, which writes over the parameters and Adam's state."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax_models import Initializer, attention, channels_last, conv2d, gelu, linear, normalize
from peer_jax import Array, Case, Job, Tree, serve, uniform

REGRESSOR, CLASSIFIER, CNN, NORMALIZED_CNN, TRANSFORMER = range(5)  # Model in cases.hpp

# The loss as a function of the other three: the parameters, the input and the targets.
Model = tuple[Callable[[Tree, Array, Array], Array], Tree, Array, Array]


def squared_error(x: Array, targets: Array) -> Array:
    return jnp.square(x - targets).mean()


def cross_entropy(x: Array, labels: Array) -> Array:
    return -(jax.nn.log_softmax(x) * jax.nn.one_hot(labels, x.shape[1])).sum() / len(x)


def mlp(row: Case, draw: Initializer) -> Model:
    regresses = row.model == REGRESSOR

    def loss(layers: Tree, x: Array, targets: Array) -> Array:
        x = linear(x, layers[0])
        for layer in layers[1:]:
            x = linear(jnp.tanh(x) if regresses else jax.nn.relu(x), layer)
        return (squared_error if regresses else cross_entropy)(x, targets)

    layers = [draw.layer(out, width) for width, out in zip([row.input[1], *row.widths], row.widths)]
    targets = uniform((row.input[0], row.widths[-1]), 2) if regresses else np.array(row.labels, np.int32)
    return loss, layers, uniform(row.input, 1), targets


def cnn(row: Case, draw: Initializer) -> Model:
    def loss(layers: Tree, x: Array, labels: Array) -> Array:
        for weights, bias, *scale in layers[:-1]:
            x = conv2d(x, weights)
            x = jax.nn.relu(normalize(x, (scale[0], bias), (0, 1, 2)) if scale else x + bias)
            batch, side, _, channels = x.shape
            x = x.reshape(batch, side // 2, 2, side // 2, 2, channels).max((2, 4))
        return cross_entropy(linear(x.transpose(0, 3, 1, 2).reshape(len(x), -1), layers[-1]), labels)

    layers = []
    _, channels, side, _ = row.input
    for out in row.widths[:-1]:
        layers.append(draw.layer(out, channels, 3, 3) + (np.ones(out, np.float32),) * (row.model == NORMALIZED_CNN))
        channels, side = out, side // 2
    layers.append(draw.layer(row.widths[-1], channels * side * side))
    return loss, layers, channels_last(uniform(row.input, 1)), np.array(row.labels, np.int32)


def transformer(row: Case, draw: Initializer) -> Model:
    batch, length, width = row.input

    def loss(layers: Tree, x: Array, targets: Array) -> Array:
        norm1, qkv, out, norm2, up, down = layers
        packed = linear(normalize(x, norm1), qkv).reshape(batch, length, 3, -1, row.widths[0])
        q, k, v = packed.transpose(2, 0, 3, 1, 4)
        x += linear(attention(q, k, v, jnp.tri(length, dtype=bool)).swapaxes(1, 2).reshape(x.shape), out)
        x += linear(gelu(linear(normalize(x, norm2), up)), down)
        return squared_error(x, targets)

    def norm() -> Tree:
        return np.ones(width, np.float32), draw(width)

    layers = [norm(), draw.layer(3 * width, width), draw.layer(width, width)]
    layers += [norm(), draw.layer(4 * width, width), draw.layer(width, 4 * width)]
    return loss, layers, uniform(row.input, 1).reshape(-1, width), uniform(row.input, 2).reshape(-1, width)


def prepare(row: Case) -> Job:
    model = transformer if row.model == TRANSFORMER else cnn if len(row.input) == 4 else mlp
    loss_of, parameters, *data = model(row, Initializer())

    def step(state: Tree, x: Array, targets: Array) -> Tree:
        _, count, parameters, means, squares = state
        loss, gradients = jax.value_and_grad(loss_of)(parameters, x, targets)
        count += 1
        means = jax.tree.map(lambda mean, g: 0.9 * mean + 0.1 * g, means, gradients)
        squares = jax.tree.map(lambda square, g: 0.999 * square + 0.001 * g * g, squares, gradients)
        # Without the barrier, the powers would be worked out again inside each parameter's loop.
        rate, scale = jax.lax.optimization_barrier((row.learning_rate / (1 - 0.9**count), 1 / (1 - 0.999**count)))
        parameters = jax.tree.map(
            lambda p, mean, square: p - rate * mean / (jnp.sqrt(square * scale) + 1e-8), parameters, means, squares
        )
        return loss, count, parameters, means, squares

    zeros = jax.tree.map(np.zeros_like, parameters)
    state = np.float32(0), np.float32(0), parameters, zeros, zeros
    return Job(step, state, data, lambda job: [float(job.run()[0]) for _ in range(row.compared_steps)])


serve(prepare)
