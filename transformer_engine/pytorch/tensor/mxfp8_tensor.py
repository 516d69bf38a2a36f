"""MXFP8: FP8 elements with one E8M0 scale per 32."""

from __future__ import annotations

from typing import Any

import torch

from transformer_engine.common.arguments import check_choice
from transformer_engine.common.library import NARROW_DTYPES, DType
from transformer_engine.common.spec import MXFP8_E4M3, CastSpec
from transformer_engine.pytorch.tensor.quantized_tensor import QuantizedTensor
from transformer_engine.pytorch.tensor.quantizer import Quantizer, element_of
from transformer_engine.pytorch.tensor.storage import QuantizedTensorStorage


class MXFP8TensorStorage(QuantizedTensorStorage):
    def get_metadata(self) -> dict[str, Any]:
        return {**super().get_metadata(), "fp8_dtype": NARROW_DTYPES[self._spec.element]}


class MXFP8Tensor(MXFP8TensorStorage, QuantizedTensor):  # type: ignore[misc]
    pass


class MXFP8Quantizer(Quantizer):
    """Casts to MXFP8.

    Args:
        fp8_dtype: DType.kFloat8E4M3 or DType.kFloat8E5M2.
        with_2d_quantization: one scale per 32x32 tile.
        scale_rounding: "up" never clips; "floor" is the OCP rule.
    """

    tensor_class = MXFP8Tensor
    storage_class = MXFP8TensorStorage

    def __init__(
        self,
        fp8_dtype: DType | torch.dtype,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        with_2d_quantization: bool = False,
        scale_rounding: str = "up",
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        self.dtype = fp8_dtype
        self.with_2d_quantization = with_2d_quantization
        self.scale_rounding = scale_rounding
        self._plain_spec()

    def _plain_spec(self) -> CastSpec:
        check_choice("scale_rounding", self.scale_rounding, ("up", "floor"))
        return MXFP8_E4M3._replace(
            element=element_of("fp8_dtype", self.dtype, ("e4m3", "e5m2")),
            square=bool(self.with_2d_quantization),
            floor=self.scale_rounding == "floor",
        )
