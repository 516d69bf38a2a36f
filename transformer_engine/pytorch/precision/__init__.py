"""How well each layer of a model bears each recipe."""

from transformer_engine.pytorch.precision.measure import precision_report
from transformer_engine.pytorch.precision.report import PrecisionReport
from transformer_engine.pytorch.precision.result import LayerPrecision

__all__ = ["LayerPrecision", "PrecisionReport", "precision_report"]
