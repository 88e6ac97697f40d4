"""Models, the YOLOv3 loss and the trainer."""

from boxwright.training.loss import YoloLoss
from boxwright.training.model import LossTerms, Model
from boxwright.training.modules import wrap_module
from boxwright.training.sources import load_model

__all__ = ["LossTerms", "Model", "YoloLoss", "load_model", "wrap_module"]
