"""Getting a `Model` from a checkpoint, a Darknet cfg or a built-in name."""

from collections.abc import Callable
from pathlib import Path

from boxwright.errors import InputError, expect
from boxwright.files import StrPath, existing_file, read_lines, read_text
from boxwright.training.backbone import BackboneYolo
from boxwright.training.checkpoint import Checkpoint, read_checkpoint
from boxwright.training.darknet.builtin import CFGS
from boxwright.training.darknet.network import Darknet
from boxwright.training.darknet.weights import load_weights
from boxwright.training.heads import resize_heads
from boxwright.training.model import Model, Network

# An architecture's `family`, and what builds the network from its other keys.
FAMILIES: dict[str, Callable[..., Network]] = {
    "darknet": lambda cfg: Darknet(cfg),
    "timm": lambda name: BackboneYolo(name),
}


def load_model(path: StrPath, weights: StrPath | None = None, names: StrPath | None = None) -> Model:
    """A trained model, in evaluation mode.

    Args:
        path: a checkpoint or a Darknet cfg.
        weights: the cfg's weights. By default, the `.weights` file of the same name.
        names: a file of class names. For a cfg, by default, the `.names` file beside it that has enough of them.
    """
    path = existing_file(path)
    if path.suffix.lower() == ".cfg":
        network = Darknet(read_text(path), str(path))
        if weights is None and not path.with_suffix(".weights").exists():
            raise InputError(f"{path} has no {path.stem}.weights beside it: give its weights with --weights.")
        load_weights(network, weights or path.with_suffix(".weights"), path)
        model, names = Model(network, network.card), names or _names_beside(path, len(network.card.classes))
    else:
        expect(weights is None, "weights", "a Darknet cfg as the model", path)
        model = restore(read_checkpoint(path), path)
    model.network.eval()
    return Model(model.network, model.card.customised(names))


def restore(checkpoint: Checkpoint, source: object) -> Model:
    options = dict(checkpoint.architecture)
    try:
        network = FAMILIES[options.pop("family")](**options)
        resize_heads(network, checkpoint.card)
        network.load_state_dict(checkpoint.weights)
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{source} is damaged: its weights, architecture and model card do not fit together."
        ) from error
    return Model(network, checkpoint.card)


def starting_model(name: str | None, weights: StrPath | None) -> Model:
    """The model that training starts from: a checkpoint, or a name or cfg with or without Darknet weights."""
    if weights is not None and Path(weights).suffix.lower() in (".safetensors", ".pt", ".pth", ".ckpt"):
        expect(name is None, "model", "none, as a checkpoint brings its own architecture", name)
        return load_model(weights)
    if name is None and weights is not None:
        name = str(existing_file(weights).with_suffix(".cfg"))
        expect(Path(name).exists(), "model", f"the cfg or built-in model that {weights} belongs to", "none")
    name = name or "small"
    if name.startswith("timm/") and not name.lower().endswith(".cfg"):
        expect(weights is None, "weights", "none, as a timm backbone brings its own", weights)
        backbone = BackboneYolo(name.removeprefix("timm/"), pretrained=True)
        return Model(backbone, backbone.card)
    expect(name in CFGS or name.lower().endswith(".cfg"), "model", f"{', '.join(CFGS)}, timm/NAME or a .cfg file", name)
    network = Darknet(CFGS[name]() if name in CFGS else read_text(name), name)
    card = network.card
    if weights is not None:
        load_weights(network, weights, name, backbone_only=True)
        if names := _names_beside(Path(weights), len(card.classes)):
            card = card.customised(names)
    return Model(network, card)


def _names_beside(path: Path, count: int) -> Path | None:
    """The `.names` file of the same name, or else the only one in the folder with `count` lines."""
    if path.with_suffix(".names").is_file():
        return path.with_suffix(".names")
    fitting = [names for names in path.parent.glob("[!.]*.names") if len(read_lines(names)) == count]
    return fitting[0] if len(fitting) == 1 else None
