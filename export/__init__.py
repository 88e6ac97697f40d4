"""From PyTorch to ONNX to an engine, and the proof that each finds the same boxes."""

from boxwright.export.engine import build_engine
from boxwright.export.onnx_export import export_onnx
from boxwright.export.parity import assert_parity, check_parity
from boxwright.export.parity_report import ParityReport

__all__ = ["ParityReport", "assert_parity", "build_engine", "check_parity", "export_onnx"]
