"""The network and the model card that a Darknet cfg describes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from boxwright.errors import InputError
from boxwright.plugins.spec import MAX_INPUT_SIDE, Level, OperatorSpec, centred_anchors
from boxwright.runtime import ModelCard
from boxwright.training.darknet.cfg import Section, parse_cfg
from boxwright.training.darknet.layers import BUILDERS, MAX_CHANNELS, Layer, Shape
from boxwright.training.yolo import YoloNetwork

MAX_PARAMETERS = 500_000_000  # An ONNX file holds at most 2 GiB.
MAX_ACTIVATIONS = 2**31


class Darknet(YoloNetwork):
    """Its outputs are those of the convolutions before the [yolo] sections, in the cfg's order."""

    learning_rate = 0.004

    def __init__(self, cfg: str, source: str = "The cfg") -> None:
        super().__init__()
        self.architecture = {"family": "darknet", "cfg": cfg}
        net, *sections = parse_cfg(cfg, source)
        with torch.device("meta"):  # First without memory, so that a huge cfg costs nothing to refuse.
            layers = _build(net, sections)
        for name, size, limit in (
            ("parameters", sum(p.numel() for layer in layers for p in layer.module.parameters()), MAX_PARAMETERS),
            ("activations an image", sum(math.prod(layer.shape) for layer in layers), MAX_ACTIVATIONS),
        ):
            if size > limit:
                raise InputError(f"{source} has {size:,} {name}, and the limit is {limit:,}.")
        layers = _build(net, sections)
        self.card = _describe(net, sections, layers)
        self.layers = nn.ModuleList(layer.module for layer in layers)
        self._sources = [layer.sources for layer in layers]
        self._last_use = {source: index for index, sources in enumerate(self._sources) for source in sources}
        self._outputs = [index - 1 for index, section in enumerate(sections) if section.kind == "yolo"]
        for index in self._outputs:  # The operator applies the sigmoid that new_coords puts here.
            self.layers[index].activation = nn.Identity()

    @property
    def head_blocks(self) -> Sequence[Any]:
        return [self.layers[index] for index in self._outputs]

    def forward(self, images: Tensor) -> list[Tensor]:
        live, heads = {-1: images}, []
        for index, (layer, sources) in enumerate(zip(self.layers, self._sources, strict=True)):
            live[index] = layer(*(live[source] for source in sources))
            if index in self._outputs:
                heads.append(live[index])
            live = {source: value for source, value in live.items() if self._last_use.get(source, 0) > index}
        return heads


def _input_shape(net: Section) -> Shape:
    sides = (net.integer(key, 0, 1, MAX_INPUT_SIDE) for key in ("height", "width"))
    return Shape(net.integer("channels", 3, 3, 3), *sides)


def _build(net: Section, sections: list[Section]) -> list[Layer]:
    shapes, layers = [_input_shape(net)], []
    for section in sections:
        layer = BUILDERS[section.kind](section, shapes)
        if not (
            min(layer.shape) > 0 and layer.shape.channels <= MAX_CHANNELS and max(layer.shape[1:]) <= MAX_INPUT_SIDE
        ):
            section.refuse(f"has an output of shape {list(layer.shape)}, which is empty or over the limit")
        heads = [source for source in layer.sources if source >= 0 and sections[source].kind == "yolo"]
        if heads:
            section.refuse("reads the output of a [yolo] layer, which is not supported")
        layers.append(layer)
        shapes.append(layer.shape)
    return layers


def _describe(net: Section, sections: list[Section], layers: list[Layer]) -> ModelCard:
    heads = [index for index, section in enumerate(sections) if section.kind == "yolo"]
    if not heads:
        raise InputError(f"{net.source} has no [yolo] section, so it is cut off or is not a detector.")
    if heads[-1] != len(sections) - 1:
        sections[heads[-1] + 1].refuse("leads to no [yolo] section, so the cfg may be cut off")
    _, height, width = _input_shape(net)
    first = sections[heads[0]]
    classes, squared = first.integer("classes", 20, 1, MAX_CHANNELS), first.integer("new_coords", 0, 0, 1)
    levels, anchors = [], []
    for index in heads:
        section, shape = sections[index], layers[index].shape
        if (section.integer("classes", 20, 1, MAX_CHANNELS), section.integer("new_coords", 0, 0, 1)) != (
            classes,
            squared,
        ):
            section.refuse("must have the classes and new_coords of the first [yolo]")
        if section.text("nms_kind", "default") not in ("default", "greedynms"):
            section.refuse("supports only nms_kind=greedynms: change the line to use plain IoU", "nms_kind")
        total, sizes = section.integer("num", 1, 1, 1000), section.numbers("anchors")
        mask = section.integers("mask", ",".join(map(str, range(total))))
        if min(sizes) <= 0 or not all(0 <= anchor < min(total, len(sizes) // 2) for anchor in mask):
            section.refuse("needs a width and a height above 0 in anchors for each entry of mask", "anchors")
        wanted = "logistic" if squared else "linear"
        before = sections[index - 1]
        if before.kind != "convolutional" or before.text("activation", "logistic") != wanted:
            section.refuse(f"must follow a [convolutional] with activation={wanted}")
        if hasattr(layers[index - 1].module, "norm") or before.integer("groups", 1, 1, MAX_CHANNELS) > 1:
            before.refuse("comes before a [yolo], where batch_normalize and groups are not supported")
        if shape.channels != len(mask) * (5 + classes):
            before.refuse(
                f"needs filters={len(mask) * (5 + classes)} for {classes} classes, got {shape.channels}", "filters"
            )
        stride = height // shape.height
        if (shape.height * stride, shape.width * stride) != (height, width):
            section.refuse(f"has a {shape.width}x{shape.height} grid, which does not divide the {width}x{height} input")
        scale_xy = section.numbers("scale_x_y", "1")[0]
        if scale_xy <= 0:
            section.refuse("needs scale_x_y above 0", "scale_x_y")
        levels.append(Level(shape.height, shape.width, len(mask), float(stride), scale_xy))
        anchors += centred_anchors([sizes[2 * anchor : 2 * anchor + 2] for anchor in mask]).tolist()
    spec = OperatorSpec(
        levels=tuple(levels),
        classes=classes,
        coding="yolo_squared" if squared else "yolo",
        scoring="objectness",
        packed=True,
        frame="letterbox" if net.integer("letter_box", 0, 0, 1) else "stretch",
        input_size=(height, width),
    )
    return ModelCard(tuple(map(str, range(classes))), spec, tuple(map(tuple, anchors)))
