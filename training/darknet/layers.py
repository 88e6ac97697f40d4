"""Darknet's layers in PyTorch, each built from its cfg section."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from boxwright.training.darknet.cfg import Section

MAX_CHANNELS, MAX_KERNEL = 2**14, 63
# As OpenCV's importer has it. Darknet's forks differ, and small models' near-dead channels make that visible.
BATCH_NORM_EPS = 1e-6
ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "leaky": partial(nn.LeakyReLU, 0.1, inplace=True),
    "relu": partial(nn.ReLU, inplace=True),
    "relu6": partial(nn.ReLU6, inplace=True),
    "mish": nn.Mish,
    "swish": nn.SiLU,
    "logistic": nn.Sigmoid,
    "linear": nn.Identity,
}


class Shape(NamedTuple):
    channels: int
    height: int
    width: int


class Layer(NamedTuple):
    module: nn.Module
    sources: list[int]  # the layers whose outputs it takes; -1 is the image
    shape: Shape


def activation(section: Section, default: str) -> nn.Module:
    name = section.text("activation", default)
    if name not in ACTIVATIONS:
        section.refuse(f"has activation={name}, which is not one of {', '.join(ACTIVATIONS)}", "activation")
    return ACTIVATIONS[name]()


def convolutional(section: Section, shapes: Sequence[Shape]) -> Layer:
    channels, height, width = shapes[-1]
    filters, size = section.integer("filters", 1, 1, MAX_CHANNELS), section.integer("size", 1, 1, MAX_KERNEL)
    groups, stride = section.integer("groups", 1, 1, MAX_CHANNELS), section.integer("stride", 1, 1, MAX_KERNEL)
    down, across = (section.integer(key, stride, 1, MAX_KERNEL) for key in ("stride_y", "stride_x"))
    padding = size // 2 if section.integer("pad", 0, 0, MAX_KERNEL) else section.integer("padding", 0, 0, MAX_KERNEL)
    dilation = section.integer("dilation", 1, 1, MAX_KERNEL) if size > 1 else 1
    normalised = section.integer("batch_normalize", 0, 0, 1) or section.integer("cbn", 0, 0, 1)
    if channels % groups or filters % groups:
        section.refuse(f"has groups={groups}, which must divide its {channels} inputs and {filters} filters", "groups")
    if dilation > 1 and 2 * padding != size - 1:
        section.refuse("supports dilation only with pad=1 and an odd size", "dilation")
    parts: OrderedDict[str, nn.Module] = OrderedDict(
        conv=nn.Conv2d(
            channels, filters, size, (down, across), padding * dilation, dilation, groups, bias=not normalised
        )
    )
    if normalised:
        parts["norm"] = nn.BatchNorm2d(filters, BATCH_NORM_EPS)
    parts["activation"] = activation(section, "logistic")
    shape = Shape(filters, (height + 2 * padding - size) // down + 1, (width + 2 * padding - size) // across + 1)
    return Layer(nn.Sequential(parts), _previous(shapes), shape)


def maxpool(section: Section, shapes: Sequence[Shape]) -> Layer:
    """Darknet's padding is the total of both sides, the smaller half first, and never wins a maximum."""
    stride = section.integer("stride", 1, 1, MAX_KERNEL)
    size = section.integer("size", stride, 1, MAX_KERNEL)
    padding = section.integer("padding", size - 1, 0, size - 1)
    before, after = padding // 2, padding - padding // 2
    module: nn.Module = nn.MaxPool2d(size, stride, before, ceil_mode=(size, stride, padding) == (2, 2, 1))
    if before != after and (size, stride) != (2, 2):
        module = nn.Sequential(nn.ReplicationPad2d((before, after, before, after)), nn.MaxPool2d(size, stride))
    channels, *sides = shapes[-1]
    return Layer(module, _previous(shapes), Shape(channels, *((side + padding - size) // stride + 1 for side in sides)))


class Route(nn.Module):
    def __init__(self, groups: int, group: int) -> None:
        super().__init__()
        self.groups, self.group = groups, group

    def forward(self, *inputs: Tensor) -> Tensor:
        parts = [x.narrow(1, x.shape[1] // self.groups * self.group, x.shape[1] // self.groups) for x in inputs]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]


def route(section: Section, shapes: Sequence[Shape]) -> Layer:
    sources, groups = _sources(section, "layers", shapes), section.integer("groups", 1, 1, MAX_CHANNELS)
    joined = [shapes[source + 1] for source in sources]
    if len({shape[1:] for shape in joined}) > 1:
        section.refuse(f"joins layers of different sizes, {[shape[1:] for shape in joined]}", "layers")
    if any(shape.channels % groups for shape in joined):
        section.refuse(f"has groups={groups}, which must divide its inputs' channels", "groups")
    shape = joined[0]._replace(channels=sum(shape.channels for shape in joined) // groups)
    return Layer(Route(groups, section.integer("group_id", 0, 0, groups - 1)), sources, shape)


class Shortcut(nn.Module):
    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, first: Tensor, *others: Tensor) -> Tensor:
        return self.activation(sum(others, first))


def shortcut(section: Section, shapes: Sequence[Shape]) -> Layer:
    sources = _previous(shapes) + _sources(section, "from", shapes)
    if len(added := {tuple(shapes[source + 1]) for source in sources}) > 1:
        section.refuse(f"adds layers of different shapes, {sorted(added)}, which is not supported", "from")
    return Layer(Shortcut(activation(section, "linear")), sources, shapes[-1])


def upsample(section: Section, shapes: Sequence[Shape]) -> Layer:
    stride, (channels, height, width) = section.integer("stride", 2, 1, MAX_KERNEL), shapes[-1]
    return Layer(nn.Upsample(scale_factor=stride), _previous(shapes), Shape(channels, height * stride, width * stride))


def unchanged(section: Section, shapes: Sequence[Shape]) -> Layer:
    return Layer(nn.Identity(), _previous(shapes), shapes[-1])


# Each takes the shapes so far: the image's, and then each earlier layer's.
BUILDERS = {
    "convolutional": convolutional,
    "maxpool": maxpool,
    "route": route,
    "shortcut": shortcut,
    "upsample": upsample,
    "dropout": unchanged,
    "yolo": unchanged,
}


def _previous(shapes: Sequence[Shape]) -> list[int]:
    return [len(shapes) - 2]


def _sources(section: Section, key: str, shapes: Sequence[Shape]) -> list[int]:
    own = len(shapes) - 1
    sources = [index + own if index < 0 else index for index in section.integers(key)]
    if not all(0 <= source < own for source in sources):
        section.refuse(f"is layer {own}, so {key}={section.text(key, '')[:40]} is not an earlier layer", key)
    return sources
