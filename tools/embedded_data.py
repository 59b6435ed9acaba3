#!/usr/bin/env python3
"""Trains the network of examples/embedded/, and writes its weights, its samples and the answers to expect.

Usage, from the repository root: tools/embedded_data.py
It needs torch, numpy and safetensors. It works in float64, so that the result hardly depends on the processor.
"""

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

FOLDER = "examples/embedded"
# The shuffled rows of digits.csv for training here, for tuning on the device, and for testing.
TRAINING, TUNING, TESTING = slice(0, 1200), slice(1200, 1440), slice(1440, None)


def fit(model: nn.Module, optimizer: torch.optim.Optimizer, inputs: Tensor, labels: Tensor, epochs: int) -> None:
    for _ in range(epochs):
        for batch, answers in zip(inputs.split(16), labels.split(16), strict=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), answers).backward()
            optimizer.step()


def quantized(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The state with 8-bit weights, laid out as docs/narrow_weights.md says. The rows must be whole groups."""
    result = {name: value for name, value in state.items() if value.dim() != 2}
    for name in state.keys() - result.keys():
        groups = state[name].unflatten(1, (-1, 32))
        scales = (groups.abs().amax(2) / 127).bfloat16()
        codes = (groups / scales.unsqueeze(2)).round().clamp(-128, 127).to(torch.int8).view(torch.uint8)
        panels = codes.flatten(1).unflatten(1, (-1, 4)).split(16)
        result[f"{name}.codes"] = torch.cat([panel.transpose(0, 1).flatten() for panel in panels])
        result[f"{name}.scales"] = torch.cat([panel.T.flatten() for panel in scales.split(16)])
        result[f"{name}.layout"] = torch.tensor([1, 8, *state[name].shape])
    return result


def main() -> None:
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    rows = torch.from_numpy(np.loadtxt("examples/data/digits.csv", delimiter=",", dtype=np.uint8))
    rows = rows[torch.randperm(len(rows))]
    images, labels = rows[:, :64], rows[:, 64]
    upright = images / 16
    shifted = nn.functional.pad(upright.reshape(-1, 8, 8)[:, :, :7], (1, 0)).flatten(1)

    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    fit(model, torch.optim.AdamW(model.parameters(), 0.003, weight_decay=0.1), upright[TRAINING], labels[TRAINING], 50)
    save_file(model.float().state_dict(), f"{FOLDER}/weights.safetensors")
    save_file(quantized(model.state_dict()), f"{FOLDER}/quantized.safetensors")
    model.double()
    logits = model(upright[TESTING])

    # What fine_tune.cpp does.
    fit(model, torch.optim.Adam(model[2].parameters(), 0.03), shifted[TUNING], labels[TUNING], 20)
    samples = {
        "tuning.images": images[TUNING],
        "tuning.labels": labels[TUNING],
        "test.images": images[TESTING],
        "test.labels": labels[TESTING],
        "pytorch.logits": logits.float(),
        "pytorch.tuned_logits": model(shifted[TESTING]).float(),
    }
    save_file({name: value.contiguous() for name, value in samples.items()}, f"{FOLDER}/samples.safetensors")


if __name__ == "__main__":
    main()
