"""The core's rotary embedding kernel."""

from __future__ import annotations

from torch import Tensor

from transformer_engine.common.library import core
from transformer_engine.pytorch.quant.native.fields import DTYPE_CODES, enter


def rotate_part(
    joint: Tensor,
    heads: range,
    part: Tensor,
    tables: tuple[Tensor, Tensor] | None,
    interleaved: bool,
    backward: bool,
) -> None:
    """Rotates `heads` of each of joint's groups into `part`, or the gradient the other way.

    `joint` is [*tokens, groups, all heads, d] and `part` is [*tokens, groups * len(heads), d], with
    one or two token axes and a last stride of 1. Without tables this is a copy. Addresses and
    strides are computed here, because each view would take as long as the launch.
    """
    *tokens, groups, _, head_dim = joint.shape
    joint_strides, (*token_strides, head_stride, _) = joint.stride()[:-1], part.stride()
    part_strides = *token_strides, len(heads) * head_stride, head_stride
    if len(tokens) == 1:
        tokens, joint_strides, part_strides = [1, *tokens], (0, *joint_strides), (0, *part_strides)
    of_joint = joint.data_ptr() + heads.start * joint_strides[3] * joint.itemsize, joint_strides
    of_part = part.data_ptr(), part_strides
    of_tables = 0, 0, 0, 0, 0
    if tables is not None:
        cos, sin = tables[0].float().contiguous(), tables[1].float().contiguous()
        assert cos.shape == sin.shape
        outer, inner, *_ = cos.expand(*tokens, 1, -1).stride()
        of_tables = cos.shape[-1], cos.data_ptr(), sin.data_ptr(), outer, inner
    ends = (of_part, of_joint) if backward else (of_joint, of_part)
    device, shape = joint.get_device(), (*tokens, groups, len(heads), head_dim)
    dtype = DTYPE_CODES[joint.dtype]
    core.rotate(device, dtype, shape, of_tables, interleaved, backward, *ends, enter(device))
