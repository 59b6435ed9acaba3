#!/usr/bin/env python3
"""Record twenty steps of PyTorch's optimizers, for tests/test_optimizers.cpp, which has the same problem and settings.

Usage, from the repository root, with PyTorch and safetensors installed:

    tools/optimizer_references.py tests/data/optimizers.safetensors

Each case is a matrix with a row of parameters for each step. Each schedule, for tests/test_schedules.cpp, has the
learning rate and the momentum before its first step and after each.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch  # type: ignore[import-not-found,unused-ignore]
from safetensors.torch import save_file  # type: ignore[import-not-found,unused-ignore]
from torch import optim  # type: ignore[import-not-found,unused-ignore]

WOLFE = "strong_wolfe"
CASES: dict[str, Callable[[list[torch.Tensor]], Any]] = {
    "sgd": lambda p: optim.SGD(p, 0.01),
    "sgd dampened": lambda p: optim.SGD(p, 0.01, 0.9, 0.3, 0.1),
    "sgd nesterov": lambda p: optim.SGD(p, 0.005, 0.8, 0, 0.1, True),
    "adam": lambda p: optim.Adam(p),
    "adam tuned": lambda p: optim.Adam(p, 0.05, (0.8, 0.9), 1e-3, 0.1),
    "adamw": lambda p: optim.AdamW(p),
    "adamw tuned": lambda p: optim.AdamW(p, 0.05, (0.8, 0.9), 1e-3, 0.3),
    "rmsprop": lambda p: optim.RMSprop(p),
    "rmsprop momentum": lambda p: optim.RMSprop(p, 0.003, 0.9, 1e-3, 0.1, 0.8),
    "rmsprop centered": lambda p: optim.RMSprop(p, 0.01, 0.9, 1e-3, 0.1, 0, True),
    "rmsprop both": lambda p: optim.RMSprop(p, 0.003, 0.9, 1e-3, 0.1, 0.8, True),
    "lbfgs": lambda p: optim.LBFGS(p, line_search_fn=WOLFE),
    "lbfgs forgetful": lambda p: optim.LBFGS(p, 1, 2, 25, 1e-7, 1e-9, 3, WOLFE),
    "lbfgs timid": lambda p: optim.LBFGS(p, 0.002, 1, 25, line_search_fn=WOLFE),
    "lbfgs bold": lambda p: optim.LBFGS(p, 30, 1, 25, line_search_fn=WOLFE),
    "lbfgs hurried": lambda p: optim.LBFGS(p, 1, 2, 3, line_search_fn=WOLFE),
}

rates = optim.lr_scheduler
SCHEDULES: dict[str, Callable[[Any], Any]] = {
    "StepLR": lambda o: rates.StepLR(o, 3),
    "ExponentialLR": lambda o: rates.ExponentialLR(o, 0.9),
    "LinearLR": lambda o: rates.LinearLR(o),
    "LinearLR down": lambda o: rates.LinearLR(o, 0.9, 0.2, 15),
    "CosineAnnealingLR": lambda o: rates.CosineAnnealingLR(o, 6, 0.01),
    "OneCycleLR": lambda o: rates.OneCycleLR(o, 2, 20),
    "OneCycleLR tuned": lambda o: rates.OneCycleLR(o, 2, 20, None, None, 0.22, "linear", True, 0.5, 0.7, 9, 2, True),
    "ReduceLROnPlateau": lambda o: rates.ReduceLROnPlateau(o, patience=1),
    "ReduceLROnPlateau tuned": lambda o: rates.ReduceLROnPlateau(o, "max", 0.5, 0, 0.5, "abs", 2, 0.04, 0.03),
    "chained": lambda o: rates.ChainedScheduler([rates.LinearLR(o), rates.CosineAnnealingLR(o, 8)]),
}


def schedule(make: Callable[[Any], Any]) -> torch.Tensor:
    """Take twenty steps. The metric of step i is 3 + sin(i) - i / 20."""
    optimizer = optim.Adam([torch.zeros(1, requires_grad=True)], 0.5)
    scheduler, group = make(optimizer), optimizer.param_groups[0]
    rows = [(group["lr"], group["betas"][0])]
    for step in range(20):
        optimizer.step()
        scheduler.step(*([3 + math.sin(step) - step / 20] if isinstance(scheduler, rates.ReduceLROnPlateau) else []))
        rows.append((group["lr"], group["betas"][0]))
    return torch.tensor(rows, dtype=torch.float64)


def trajectory(make: Callable[[list[torch.Tensor]], Any]) -> torch.Tensor:
    """Descend a valley like Rosenbrock's. The learning rate is halved after ten steps."""
    start = torch.arange(11, dtype=torch.float64).sin()
    pieces = start[:9].reshape(3, 3), start[9:]
    parameters = [piece.clone().requires_grad_() for piece in pieces]
    optimizer = make(parameters)

    def joined() -> torch.Tensor:
        return torch.cat([parameter.flatten() for parameter in parameters])

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        x = joined()
        loss = (5 * (x[1:] - x[:-1].square()).square() + (x[:-1] - 1).square()).sum()
        loss.backward()  # type: ignore[no-untyped-call,unused-ignore]
        return loss

    rows = []
    for step in range(20):
        if step == 10:
            optimizer.param_groups[0]["lr"] /= 2
        optimizer.step(closure)
        rows.append(joined().detach())
    return torch.stack(rows)


if __name__ == "__main__":
    references = {name: trajectory(make) for name, make in CASES.items()}
    save_file(references | {name: schedule(make) for name, make in SCHEDULES.items()}, sys.argv[1])
