"""Train a small network in two stages, over a nested configuration. From the project's folder:

torch-mlu-cross run examples/staged.py:experiment -c examples/staged.yaml --maximize accuracy

Then edit `finetune`, and add --dry-run to see which cells the edit makes stale.
"""

import copy
import dataclasses
import math
from pathlib import Path

import pictures
import torch
from torch import nn

from torch_mlu_cross import tensor_orch as orch


@dataclasses.dataclass
class Network:
    width: int
    depth: int


@dataclasses.dataclass
class Schedule:
    lr: float
    steps: int


def descend(model: nn.Module, loss_of, schedule: Schedule) -> float:
    optimiser = torch.optim.Adam(model.parameters(), schedule.lr)
    for _ in range(schedule.steps):
        optimiser.zero_grad()
        (loss := loss_of(model)).backward()
        optimiser.step()
    return loss.item()


def lose_the_first_try(marker: Path) -> None:
    """Stands for a machine that is taken away in the middle of a job."""
    if not marker.exists():
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
        raise ConnectionError("the machine was lost")
    marker.unlink()


@orch.define
def spirals(points, noise):
    """Points on two spirals, and on which one each lies."""
    with orch.seeded(0):
        radius, label = torch.rand(points).sqrt(), torch.randint(2, (points,))
        angle = 2.5 * math.pi * radius + math.pi * label
        on_spiral = radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)
        return {"x": 3 * (on_spiral + noise * torch.randn(points, 2)), "label": label}


@orch.define
def pretrain(x, network: Network, schedule: Schedule, seed):
    """Layers that have learnt to take noise off the points, with no labels."""
    with orch.seeded(seed):
        sizes = [2] + [network.width] * (network.depth - 1)
        layers = nn.Sequential(
            *(m for n in sizes for m in (nn.Linear(n, network.width), nn.Tanh()))
        )
        noisy, model = (
            x + 0.3 * torch.randn_like(x),
            nn.Sequential(layers, nn.Linear(network.width, 2)),
        )
    descend(model, lambda model: (model(noisy) - x).square().mean(), schedule)
    return layers


@orch.define(retries=1)
def finetune(layers, data, schedule: Schedule, seed):
    """Teach them the labels of half of the points, and test them on the others."""
    if (seed, schedule.lr) == (0, 0.1) and len(layers) == 2:
        lose_the_first_try(Path("out/staged.tried"))
    (x, test_x), (label, test_label) = data["x"].chunk(2), data["label"].chunk(2)
    with orch.seeded(seed):
        model = nn.Sequential(copy.deepcopy(layers), nn.Linear(layers[-2].out_features, 2))
    loss = descend(model, lambda model: nn.functional.cross_entropy(model(x), label), schedule)
    return {"loss": loss, "accuracy": (model(test_x).argmax(1) == test_label).double().mean()}


@orch.define(reduce="seed", skip_failed=True)
def over_seeds(loss, accuracy):
    return {"loss": loss.mean(), "accuracy": accuracy.mean(), "worst": accuracy.min()}


@orch.define(reduce=["width", "lr"], cache=False)
def plot(accuracy, width, depth, lr, path, count=6):
    """A bar for each of the best settings. The four tensors have an entry for each cell."""
    accuracy, width, depth, lr = (x.flatten() for x in (accuracy, width, depth, lr))
    best = accuracy.argsort()[-count:]
    names = [f"width {width[at]}, depth {depth[at]}, lr {lr[at]:g}" for at in best]
    axes = pictures.panels(1)
    axes.bar_label(axes.barh(names, accuracy[best]), fmt="%.3f", padding=-36, color="white")
    axes.set(xlim=(0, 1), xlabel="test accuracy, mean over seeds")
    pictures.save(axes, Path(path))
    return path


def experiment():
    data = spirals()
    layers = pretrain(data["x"])
    runs = finetune(layers, data)
    summary = over_seeds(runs["loss"], runs["accuracy"])
    return {"settings": summary, "picture": plot(summary["accuracy"])}
