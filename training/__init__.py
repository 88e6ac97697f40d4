"""Models, the YOLOv3 loss and the trainer."""

from typing import TYPE_CHECKING

from boxwright.lazy import lazy_names

if TYPE_CHECKING:
    from boxwright.training.loss import YoloLoss
    from boxwright.training.model import LossTerms, Model
    from boxwright.training.modules import wrap_module
    from boxwright.training.sources import load_model

__all__ = ["LossTerms", "Model", "YoloLoss", "load_model", "wrap_module"]
__getattr__ = lazy_names(
    __name__,
    {"loss": ["YoloLoss"], "model": ["LossTerms", "Model"], "modules": ["wrap_module"], "sources": ["load_model"]},
)
