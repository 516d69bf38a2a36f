"""A quantized tensor that behaves as the high-precision tensor it stands for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from transformer_engine.common.spec import CastSpec
from transformer_engine.pytorch.kernels import WIDE_DTYPES, Operand, Quantized, check_operand
from transformer_engine.pytorch.tensor.storage import (
    FIELDS,
    QuantizedTensorStorage,
    as_matrix_shape,
)

aten = torch.ops.aten
PICKLE_VERSION = 1


class StraightThrough(torch.autograd.Function):
    """Applies a cast, and passes the gradient back unchanged."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cast: Callable[[Tensor], Tensor]) -> Tensor:
        return cast(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class QuantizedTensor(QuantizedTensorStorage, Tensor):  # type: ignore[misc]
    """Cloning, detaching, moving and reshaping the leading dimensions keep the bytes.

    In-place operations and `t[index] = value` cast their result back. Every other operation,
    slicing included, works on a dequantized copy and returns a plain tensor.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    size = Tensor.size  # type: ignore[assignment]

    @classmethod
    def _blank(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        def cast(tensor: Any) -> Tensor:
            return QuantizedTensorStorage.dequantize(tensor, dtype=dtype)

        values: Tensor = StraightThrough.apply(self, cast) if self.requires_grad else cast(self)
        return values

    def quantize_(self, tensor: Tensor) -> QuantizedTensor:
        """Casts `tensor` into this one."""
        with torch.no_grad():
            self.copy_(tensor)
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        values = _plain(self)
        values[index] = value
        self.copy_(values)

    def _map(
        self,
        change: Callable[[Tensor], Tensor],
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
    ) -> QuantizedTensor:
        """A tensor of the same class around change(t) for each stored tensor t."""
        rows, cols = as_matrix_shape(self._shape)
        held = {name: change(tensor) for name, tensor in self._held().items()}
        copies = _copies_from(held, self._spec, rows, cols)
        made: QuantizedTensor = self.from_copies(
            copies, self._shape if shape is None else shape, dtype or self.dtype
        )
        return made

    def _held(self) -> dict[str, Tensor]:
        tensors = {name: getattr(self, name) for names in FIELDS.values() for name in names}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def _assign(self, source: Tensor) -> None:
        if (
            isinstance(source, QuantizedTensor)
            and (source._spec, source._shape) == (self._spec, self._shape)
            and self._held().keys() <= source._held().keys()
        ):
            for name, tensor in self._held().items():
                tensor.copy_(getattr(source, name))
            return
        values = _plain(source).to(self.device)
        values = values if values.dtype in WIDE_DTYPES else values.float()
        self._overwrite(values.expand(self._shape))

    def _keep_quantized(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The result of an operation that needs no values, or None."""
        if func in (aten.detach.default, aten.alias.default):
            return self._map(lambda tensor: tensor)
        if func is aten.clone.default:
            return self._map(Tensor.clone)
        if func is aten._to_copy.default and kwargs.get("dtype") in (None, self.dtype):
            device = kwargs.get("device") or self.device
            return self._map(lambda tensor: tensor.to(device, copy=True))
        if func in (aten.view.default, aten._unsafe_view.default):
            shape = torch.empty(self._shape, device="meta").view(args[1]).shape
            if as_matrix_shape(shape) == as_matrix_shape(self._shape):
                return self._map(lambda tensor: tensor, shape)
        return None

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], QuantizedTensor):
            if func is aten.copy_.default:
                args[0]._assign(args[1])
                return args[0]
            kept = args[0]._keep_quantized(func, args, kwargs)
            if kept is not None:
                return return_and_correct_aliasing(func, args, kwargs, kept)
        return _run_dequantized(func, args, kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[type, CastSpec, torch.dtype]]:
        return list(self._held()), (type(self), self._spec, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        held: dict[str, Tensor], context: Any, shape: Sequence[int], strides: Sequence[int]
    ) -> Any:
        cls, spec, dtype = context
        return cls.from_copies(_copies_from(held, spec, *as_matrix_shape(shape)), shape, dtype)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        description = (type(self), self._spec._asdict(), list(self._shape), self.dtype)
        return rebuild, (PICKLE_VERSION, *description, self._held(), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self._map(Tensor.clone).requires_grad_(self.requires_grad)


def _plain(tensor: Tensor) -> Tensor:
    if isinstance(tensor, QuantizedTensor):
        return QuantizedTensorStorage.dequantize(tensor)
    return tensor


def _run_dequantized(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operation on plain values, and casts back the arguments that it wrote to."""
    if torch.Tag.inplace_view in func.tags:
        raise NotImplementedError(f"{func} would reshape a quantized tensor; dequantize it first")
    values: dict[int, Tensor] = {}

    def unwrap(tensor: QuantizedTensor) -> Tensor:
        if id(tensor) not in values:
            values[id(tensor)] = _plain(tensor)
        return values[id(tensor)]

    plain_args, plain_kwargs = tree_map_only(QuantizedTensor, unwrap, (args, kwargs))
    result = func(*plain_args, **plain_kwargs)

    written: dict[int, Tensor] = {}
    for position, parameter in enumerate(func._schema.arguments):
        if parameter.alias_info is None or not parameter.alias_info.is_write:
            continue
        given = args[position] if position < len(args) else kwargs.get(parameter.name)
        for tensor in given if isinstance(given, list | tuple) else [given]:
            if isinstance(tensor, QuantizedTensor):
                tensor._assign(values[id(tensor)])
                written[id(values[id(tensor)])] = tensor
    return tree_map_only(Tensor, lambda tensor: written.get(id(tensor), tensor), result)


def _copies_from(held: dict[str, Any], spec: CastSpec, rows: int, cols: int) -> Quantized:
    def copy(columnwise: bool) -> Operand | None:
        data, scale, amax = (held.get(name) for name in FIELDS[columnwise])
        if data is None:
            return None
        return Operand(data, scale, amax, spec, columnwise, rows, cols)  # type: ignore[arg-type]

    return Quantized(copy(False), copy(True))


def rebuild(
    version: int,
    cls: type[QuantizedTensor],
    spec_fields: dict[str, Any],
    shape: list[int],
    dtype: torch.dtype,
    held: dict[str, Tensor],
    requires_grad: bool,
) -> Any:
    """Unpickles a quantized tensor. Files refer to this function by its module and name."""
    if version != PICKLE_VERSION:
        raise ValueError(
            f"a saved quantized tensor has format version {version}, but this release reads "
            f"version {PICKLE_VERSION}; upgrade transformer_engine"
        )
    spec = CastSpec(**spec_fields)
    spec.validate()
    copies = _copies_from(held, spec, *as_matrix_shape(shape))
    if not any(copies):
        raise ValueError("a saved quantized tensor has neither rowwise_data nor columnwise_data")
    for copy in filter(None, copies):
        check_operand(copy)
    return cls.from_copies(copies, shape, dtype).requires_grad_(requires_grad)
