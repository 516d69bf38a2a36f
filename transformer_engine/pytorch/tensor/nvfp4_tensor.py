"""NVFP4: E2M1 elements with one E4M3 scale per 16 and one FP32 amax per copy."""

from __future__ import annotations

from typing import Any

from transformer_engine.common.arguments import refuse
from transformer_engine.common.library import DType
from transformer_engine.common.spec import NVFP4, CastSpec, with_quantizer_options
from transformer_engine.pytorch.tensor.quantized_tensor import QuantizedTensor
from transformer_engine.pytorch.tensor.quantizer import Quantizer, element_of
from transformer_engine.pytorch.tensor.storage import QuantizedTensorStorage


class NVFP4TensorStorage(QuantizedTensorStorage):
    _usual_spec = NVFP4

    def get_metadata(self) -> dict[str, Any]:
        return {**super().get_metadata(), "fp4_dtype": DType.kFloat4E2M1}


class NVFP4Tensor(NVFP4TensorStorage, QuantizedTensor):  # type: ignore[misc]
    pass


class NVFP4Quantizer(Quantizer):
    """Casts to NVFP4.

    Args:
        with_rht: the column copy holds the random Hadamard transform. Its amax is taken after the
            transform, so `with_post_rht_amax` must be set too.
        with_2d_quantization: one scale per 16x16 tile.
        stochastic_rounding: seeded from PyTorch's generator for the tensor's device.
        row_scaled_nvfp4: one amax for each row, and in the column copy for each column.
        nvfp4_use_4over6: a block's amax goes to 4 instead of 6 if its error is then smaller.
        nvfp4_e4m3_max: the block scale that stands for the tensor's amax. 0 stands for 448; with
            4over6 or the search, 256 lets the largest blocks go to 4 too.
        nvfp4_4over6_err_mode: the error that decides, "MAE" or "MSE".
        nvfp4_scale_search: each block takes the one of five scales with the least squared error.
        with_amax_reduction, amax_reduction_group: see Quantizer.
    """

    tensor_class = NVFP4Tensor
    storage_class = NVFP4TensorStorage
    row_scaled_nvfp4 = nvfp4_use_4over6 = nvfp4_scale_search = False
    nvfp4_e4m3_max = 448
    nvfp4_4over6_err_mode = "MAE"

    def __init__(
        self,
        fp4_dtype: DType = DType.kFloat4E2M1,
        rowwise: bool = True,
        columnwise: bool = True,
        with_amax_reduction: bool = False,
        amax_reduction_group: object = None,
        with_rht: bool = False,
        with_post_rht_amax: bool = False,
        with_2d_quantization: bool = False,
        stochastic_rounding: bool = False,
        row_scaled_nvfp4: bool = False,
        nvfp4_use_4over6: bool = False,
        nvfp4_e4m3_max: int = 448,
        nvfp4_4over6_err_mode: str = "MAE",
        with_random_sign_mask: bool = True,
        *,
        nvfp4_scale_search: bool = False,
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        refuse("NVFP4Quantizer", with_random_sign_mask=(with_random_sign_mask, True))
        self.dtype = fp4_dtype
        self.with_amax_reduction = with_amax_reduction
        self.amax_reduction_group = amax_reduction_group
        self.with_rht, self.with_post_rht_amax = with_rht, with_post_rht_amax
        self.with_2d_quantization = with_2d_quantization
        self.stochastic_rounding = stochastic_rounding
        self.row_scaled_nvfp4, self.nvfp4_use_4over6 = row_scaled_nvfp4, nvfp4_use_4over6
        self.nvfp4_e4m3_max, self.nvfp4_4over6_err_mode = nvfp4_e4m3_max, nvfp4_4over6_err_mode
        self.nvfp4_scale_search = nvfp4_scale_search
        self._plain_spec()

    def _plain_spec(self) -> CastSpec:
        if self.with_rht and not self.with_post_rht_amax:
            raise NotImplementedError(
                "with_rht=True needs with_post_rht_amax=True: an amax from before the transform "
                "would clip"
            )
        spec = NVFP4._replace(
            element=element_of("fp4_dtype", self.dtype, ("e2m1",)),
            square=bool(self.with_2d_quantization),
            hadamard=bool(self.with_rht),
            stochastic=bool(self.stochastic_rounding),
        )
        four_over_six = self.nvfp4_use_4over6, self.nvfp4_e4m3_max, self.nvfp4_4over6_err_mode
        return with_quantizer_options(
            spec, self.row_scaled_nvfp4, self.nvfp4_scale_search, *four_over_six
        )
