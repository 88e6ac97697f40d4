"""Models, the YOLOv3 loss and the trainer."""

from boxwright.training.loss import LossTerms, YoloLoss
from boxwright.training.model import Model
from boxwright.training.sources import load_model

__all__ = ["LossTerms", "Model", "YoloLoss", "load_model"]
