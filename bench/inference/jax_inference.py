"""Each model is one compiled function. Batch normalization is folded into the weights beforehand."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax_models import Initializer, attention, channels_last, conv2d, linear, normalize, outputs_last
from peer_jax import Array, Case, Job, Tree, job_of, serve, uniform


def resnet18(row: Case, draw: Initializer) -> Job:
    def folded(channels: int, out: int, size: int) -> Tree:
        kernel, mean, variance, weight, bias = draw(out, channels, size, size), *(draw(out) for _ in range(4))
        scale = (weight + 1) / np.sqrt(variance + 0.5 + 1e-5)
        return outputs_last(kernel) * scale, bias - mean * scale

    def convolve(x: Array, layer: Tree, stride: int = 1) -> Array:
        return conv2d(x, layer[0], stride) + layer[1]

    def classify(x: Array, stem: Tree, blocks: Tree, head: Tree) -> Array:
        x = jax.nn.relu(convolve(x, stem, 2))
        x = lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), ((0, 0), (1, 1), (1, 1), (0, 0)))
        for first, second, *shortcut in blocks:
            inner = convolve(jax.nn.relu(convolve(x, first, 2 if shortcut else 1)), second)
            x = jax.nn.relu(inner + (convolve(x, shortcut[0], 2) if shortcut else x))
        return linear(x.mean((1, 2)), head)

    stem, blocks = folded(row.image[1], row.blocks[0], 7), []
    for channels, out in zip([row.blocks[0], *row.blocks], row.blocks):
        blocks.append([folded(channels, out, 3), folded(out, out, 3)])
        if out != channels:
            blocks[-1].append(folded(channels, out, 1))
    return job_of(classify, channels_last(uniform(row.image, 1)), stem, blocks, draw.layer(row.classes, row.blocks[-1]))


def decoder_step(row: Case, draw: Initializer) -> Job:
    """The state is the logits and the caches. One that is set aside beforehand is written in place."""
    width, context = row.width, row.context

    def step(state: Tree, words: Array, positions: Array, layers: Tree, last_norm: Tree, old_caches: Tree) -> Tree:
        x, caches = (words[row.token] + positions[context])[None], []
        for (norm1, qkv, out, norm2, up, down), pair in zip(layers, old_caches or state[1]):
            q, *entries = linear(normalize(x, norm1), qkv).reshape(3, row.heads, 1, -1)
            if row.concatenates:
                k, v = (jnp.concatenate(parts, 1) for parts in zip(pair, entries))
            else:
                k, v = (lax.dynamic_update_slice_in_dim(c, entry, context, 1) for c, entry in zip(pair, entries))
            caches.append((k, v))
            x += linear(attention(q, k, v).reshape(1, -1), out)
            x += linear(jax.nn.gelu(linear(normalize(x, norm2), up), approximate=True), down)
        return normalize(x, last_norm) @ words.T, caches

    words, positions = draw(row.vocabulary, width), draw(context + 1, width)
    shapes = [(width,), (3 * width, width), (width, width), (width,), (4 * width, width), (width, 4 * width)]
    layers = [[draw.layer(*shape) for shape in shapes] for _ in range(row.layers)]
    shape = row.heads, context * (1 if row.concatenates else 2), width // row.heads
    pair = uniform(shape, 1), uniform(shape, 2)
    # A compiled function has fixed shapes, so JAX is spared the part of the cache that is not yet used.
    used = tuple(cache[:, np.arange(context + 1) % shape[1]] for cache in pair)
    state = np.zeros((1, row.vocabulary), np.float32), [used] * row.layers
    operands = words, positions, layers, draw.layer(width), [pair] * row.layers if row.concatenates else None
    return Job(step, state, operands, lambda job: np.array(job.run()[0]))


def padded_attention(row: Case, _: Initializer) -> Job:
    mask = np.arange(row.attended[2]) < row.unpadded
    return job_of(attention, *(uniform(row.attended, seed) for seed in (1, 2, 3)), mask)


def lstm_step(row: Case, draw: Initializer) -> Job:
    def cell(x: Array, h: Array, c: Array, weight_ih: Array, weight_hh: Array, bias: Array) -> Tree:
        i, f, g, o = (weight_ih @ x + weight_hh @ h + bias).reshape(4, -1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        return jax.nn.sigmoid(o) * jnp.tanh(c), c

    inputs, units = row.lstm_inputs, row.lstm_units
    weights = draw(4 * units, inputs), draw(4 * units, units), draw(4 * units) + draw(4 * units)
    operands = uniform([inputs], 1), uniform([units], 2), uniform([units], 3), *weights
    return job_of(cell, *operands, convert=lambda state: np.array(state[0]))


MODELS = [resnet18, decoder_step, padded_attention, lstm_step]  # in the order of Model in cases.hpp
serve(lambda row: MODELS[row.model](row, Initializer()))
