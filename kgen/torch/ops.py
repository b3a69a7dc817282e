"""The operators in `torch.ops.kgen`, which are what `torch.compile` sees of a module.

Packed weights are no tensors. An operator finds them by a small buffer of their module's, so all
layers of one shape share a graph, and a CUDA graph has no input on the host. Autograd, autocast and vmap are
handled in the operators, so that a traced or exported graph behaves as its module does.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map

from kgen.errors import KgenError
from kgen.torch.outputs import rule_behind
from kgen.torch.packed import HALVES, packed_behind

# `Library` adds a few microseconds to a call, where `torch.library.custom_op` adds tens.
_LIBRARY = torch.library.Library("kgen", "DEF")
_TAGS = (torch.Tag.pt2_compliant_tag,)
_NO_GRADIENT = "kgen's ops are for inference, and have no gradient. Detach their inputs, or use torch.no_grad()"

_LIBRARY.define("run(Tensor handle, Tensor[] inputs, str names, str rule) -> Tensor[]", tags=_TAGS)
_LIBRARY.define("run_linear(Tensor handle, Tensor x, Tensor? bias, Tensor? source, SymInt rows) -> Tensor", tags=_TAGS)
_LIBRARY.define("weight(Tensor handle, SymInt rows, SymInt columns, Tensor? source=None) -> Tensor", tags=_TAGS)
_LIBRARY.define("frozen_weight(Tensor handle, SymInt rows, SymInt columns) -> Tensor", tags=_TAGS)
_LIBRARY.define("no_gradient(Tensor gradient, Tensor like) -> Tensor", tags=_TAGS)


def can_bypass(tensors: Iterable[Tensor | None]) -> bool:
    """Whether a call may go around PyTorch's dispatcher, which would cost more than a small GEMM does.

    It may not if a compiler, a tracer, autograd, a `torch.func` transform or a dispatch mode must see it.
    """
    core = torch._C
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0:
        return False
    if core._is_tracing() or core._len_torch_dispatch_stack() or core._are_functorch_transforms_active():
        return False
    has_grad = torch.is_grad_enabled()
    for tensor in tensors:
        if isinstance(tensor, Tensor) and (tensor.is_meta or (has_grad and tensor.requires_grad)):
            return False
    return True


def uncompiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it outside any graph. As a decorator, `torch.compiler.disable` would always import the compiler."""
    return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*arguments)


def autocast(x: Tensor) -> Tensor:
    """What autocast makes of the input of `torch.nn.Linear`."""
    if x.is_floating_point() and x.dtype != torch.float64 and torch.is_autocast_enabled(device := x.device.type):
        return x.to(torch.get_autocast_dtype(device))
    return x


def _run(handle: Tensor, inputs: list[Tensor], names: str, rule: str) -> list[Tensor]:
    """`names` are those of the inputs, with spaces between them. `rule` is the key of an `OutputRule`."""
    results = packed_behind(handle).run(dict(zip(names.split(), inputs, strict=True)))
    return list(results) if isinstance(results, tuple) else [results]


def _run_linear(handle: Tensor, x: Tensor, bias: Tensor | None, source: Tensor | None, rows: int) -> Tensor:
    return packed_behind(handle).run_linear(x, bias, source, rows)


def _weight(handle: Tensor, rows: int, columns: int, source: Tensor | None = None) -> Tensor:
    stored = packed_behind(handle).current()
    if source is not None:
        stored.follow(source, rows)
    return stored.dequantized().to(handle).contiguous()


def _frozen(mode: FunctionalTensorMode, operator: Any, types: Any, arguments: tuple, keywords: dict) -> Tensor:
    """The compiler then refuses a write to this copy of the weights, or to any view of it, which would be lost."""
    with mode:
        weight = torch.ops.kgen.weight.default(*arguments)
    torch._freeze_functional_tensor(weight.elem)  # type: ignore[attr-defined]
    return weight


def _no_gradient(gradient: Tensor, like: Tensor) -> Tensor:
    raise KgenError(_NO_GRADIENT)


def _outputs(handle: Tensor, inputs: list[Tensor], names: str, rule: str) -> list[Tensor]:
    return rule_behind(rule).empty_outputs((inputs or [handle])[0], dict(zip(names.split(), inputs, strict=True)))


class _WithoutGradient(torch.autograd.Function):
    """Ties outputs to inputs, so that a backward pass stops with an error and does not go on with a wrong sum.

    The error comes from an operator, since `torch.compile` traces the backward pass even if it is never run.
    """

    @staticmethod
    def forward(context: Any, run: Callable[[], Any], *tracked: Tensor) -> Any:
        context.save_for_backward(*tracked)
        results = run()
        return tuple(results) if isinstance(results, list) else results

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(torch.ops.kgen.no_gradient(gradients[-1], tensor) for tensor in context.saved_tensors)


def _is_tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _has_tangent(tensor: Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def _autograd(operator: Any, keys: Any, *arguments: Any) -> Any:
    """`torch.library.register_autograd` would take the derivative in forward mode to be zero."""

    def run() -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    tensors = [t for a in arguments for t in (a if isinstance(a, list) else [a]) if isinstance(t, Tensor)]
    tracked = list(filter(_is_tracked, tensors))
    if any(map(_has_tangent, tensors)) or any(map(torch._C._functorch.is_gradtrackingtensor, tracked)):
        raise KgenError(_NO_GRADIENT)
    results = _WithoutGradient.apply(run, *tracked) if tracked else run()
    return list(results) if isinstance(results, tuple) else results


def _linear_autograd(keys: Any, handle: Tensor, x: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    """The bias does have a derivative."""
    operator = torch.ops.kgen.run_linear.default
    if bias is not None and (_is_tracked(bias) or _has_tangent(bias)):
        return (operator(handle, x.float() if x.dtype in HALVES else x, None, *rest) + bias).to(x.dtype)
    return _autograd(operator, keys, handle, x, bias, *rest)


def _linear_autocast(handle: Tensor, x: Tensor, *rest: Any) -> Tensor:
    x = autocast(x)
    with torch.autocast(handle.device.type, enabled=False), torch.autocast(x.device.type, enabled=False):
        return torch.ops.kgen.run_linear.default(handle, x, *rest)


def _vmap(operator: Any, info: Any, axes: tuple, *arguments: Any) -> tuple[Any, int]:
    """A batch of x alone is one more leading axis, if the op takes those. Any other is run one member at a time."""
    handle_axis, x_axis, *others = tree_leaves(axes)
    is_alone = x_axis is not None and handle_axis is None and others.count(None) == len(others)
    if is_alone and (operator is not torch.ops.kgen.run.default or rule_behind(arguments[-1]).takes_batches):
        return operator(*tree_map(lambda a, axis: a if axis is None else a.movedim(axis, 0), arguments, axes)), 0

    def member(index: int) -> Any:
        return operator(*tree_map(lambda a, axis: a if axis is None else a.select(axis, index), arguments, axes))

    return tree_map(lambda *results: torch.stack(results), *map(member, range(info.batch_size))), 0


for _name, _real, _fake in (
    ("run", _run, _outputs),
    ("run_linear", _run_linear, lambda handle, x, bias, source, rows: x.new_empty((*x.shape[:-1], rows))),
    ("weight", _weight, lambda handle, rows, columns, source=None: handle.new_empty(rows, columns)),
    ("frozen_weight", _weight, lambda handle, rows, columns: handle.new_empty(rows, columns)),
    ("no_gradient", _no_gradient, lambda gradient, like: torch.empty_like(like)),
):
    _LIBRARY.impl(_name, partial(uncompiled, _real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"kgen::{_name}", _fake, lib=_LIBRARY)
    if _name.startswith("run"):
        _operator = getattr(torch.ops.kgen, _name).default
        _kernel = _linear_autograd if _real is _run_linear else partial(_autograd, _operator)
        _LIBRARY.impl(_name, partial(uncompiled, _kernel), "Autograd", with_keyset=True)
        torch.library.register_vmap(_operator, partial(_vmap, _operator), lib=_LIBRARY)
torch.library.register_torch_dispatch("kgen::frozen_weight", FunctionalTensorMode, _frozen, lib=_LIBRARY)
for _key in ("AutocastCPU", "AutocastCUDA"):
    _LIBRARY.impl("run_linear", _linear_autocast, _key)
