#!/usr/bin/env python3
"""Record what PyTorch's layers compute, values and gradients, for tests/test_layers.cpp.

Usage, from the repository root, with PyTorch and safetensors installed:

    tools/layer_references.py tests/data/layers.safetensors

A case has its first state under "CASE.state.", inputs "CASE.in.N", outputs "CASE.out.N", the gradients of the sum of
the sines of all outputs under "CASE.grad.", and its buffers afterwards under "CASE.after.".
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch  # type: ignore[import-not-found,unused-ignore]
from safetensors.torch import save_file  # type: ignore[import-not-found,unused-ignore]
from torch import nn  # type: ignore[import-not-found,unused-ignore]

REFERENCES: dict[str, torch.Tensor] = {}


def keep(name: str, value: torch.Tensor | None) -> None:
    """Add a copy to the file."""
    assert value is not None, name
    REFERENCES[name] = value.detach().contiguous().clone()


def flattened(outputs: Any) -> list[torch.Tensor]:
    """Return the tensors of nested tuples."""
    return [x for part in outputs for x in flattened(part)] if isinstance(outputs, tuple) else [outputs]


def record(
    case: str,
    layer: nn.Module,
    shapes: Sequence[tuple[int, ...]],
    call: Callable[..., Any] = lambda layer, *inputs: layer(*inputs),
) -> None:
    """Run one layer. Its state is redrawn, since ones and zeros would hide mistakes."""
    for name, value in layer.state_dict().items():
        if value.is_floating_point():
            value.uniform_(0.2 if name.endswith("running_var") else -1, 1)
        keep(f"{case}.state.{name}", value)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    outputs = flattened(call(layer, *inputs))
    torch.stack([y.sin().sum() for y in outputs]).sum().backward()  # type: ignore[no-untyped-call,unused-ignore]
    for i, x in enumerate(inputs):
        keep(f"{case}.in.{i}", x)
        keep(f"{case}.grad.{i}", x.grad)
    for i, y in enumerate(outputs):
        keep(f"{case}.out.{i}", y)
    for name, parameter in layer.named_parameters():
        keep(f"{case}.grad.{name}", parameter.grad)
    for name, buffer in layer.named_buffers():
        keep(f"{case}.after.{name}", buffer)


def main(path: str) -> None:
    """Write every case."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    deep: dict[str, Any] = {"num_layers": 2, "bidirectional": True, "batch_first": True}
    record("lstm", nn.LSTM(3, 2), [(4, 2, 3)])
    record("lstm_deep", nn.LSTM(3, 2, **deep), [(3, 5, 3), (4, 3, 2), (4, 3, 2)], lambda f, x, h, c: f(x, (h, c)))
    record("lstm_single", nn.LSTM(3, 2, bias=False, batch_first=True), [(4, 3)])
    record("gru", nn.GRU(3, 2), [(4, 2, 3)])
    record("gru_deep", nn.GRU(3, 2, **deep), [(3, 5, 3), (4, 3, 2)])

    future = torch.ones(3, 3, dtype=torch.bool).triu(1)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    record("self", nn.MultiheadAttention(4, 2), [(3, 2, 4)], lambda f, x: f(x, x, x, attn_mask=future)[0])
    record(
        "cross",
        nn.MultiheadAttention(6, 2, batch_first=True),
        [(2, 3, 6), (2, 5, 6), (2, 5, 6)],
        lambda f, q, k, v: f(q, k, v, key_padding_mask=padding)[0],
    )
    record("single", nn.MultiheadAttention(4, 2, bias=False), [(3, 4)], lambda f, x: f(x, x, x)[0])

    record("batch_norm", nn.BatchNorm2d(3, eps=1e-3, momentum=0.3), [(2, 3, 2, 2)], lambda f, x: (f(x), f(x * x)))
    record("batch_norm_eval", nn.BatchNorm2d(3).eval(), [(2, 3, 2, 2)])
    record("layer_norm", nn.LayerNorm([3, 2]), [(2, 3, 2)])
    record("conv1d", nn.Conv1d(2, 3, 2, stride=2, padding=1), [(2, 2, 5)])
    record("embedding", nn.Embedding(4, 2), [], lambda f: f(torch.tensor([[3, 0], [3, 1]])))
    chain = nn.Sequential(
        *(nn.Conv2d(2, 4, (3, 2), padding=1, groups=2, bias=False), nn.LeakyReLU(0.2), nn.MaxPool2d(3, 1, 1)),
        *(nn.AvgPool2d(2, 1), nn.AdaptiveAvgPool2d((2, 3)), nn.ELU(), nn.Flatten()),
        nn.Sequential(nn.Linear(24, 3), nn.GELU(), nn.SiLU(), nn.Softplus(), nn.Tanh(), nn.Sigmoid()),
        *(nn.GELU("tanh"), nn.ReLU(), nn.Identity(), nn.Softmax(0), nn.LogSoftmax(-1)),
    )
    record("chain", chain, [(2, 2, 6, 5)])

    record("rms_norm", nn.RMSNorm([3, 2]), [(2, 3, 2)])
    record("group_norm", nn.GroupNorm(2, 6, eps=1e-3), [(2, 6, 2, 3)])
    record("batch_norm1d", nn.BatchNorm1d(3), [(4, 3), (2, 3, 5)], lambda f, x, y: (f(x), f(y)))
    record("lstm_cell", nn.LSTMCell(3, 2), [(4, 3), (4, 3)], lambda f, x, y: f(y, f(x)))
    record("gru_cell", nn.GRUCell(3, 2, bias=False), [(3,), (3,)], lambda f, x, y: f(y, f(x)))
    save_file(REFERENCES, path)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
