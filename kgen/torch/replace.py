"""`replace_linears`: which modules of a model get a stand-in, and what is left in float."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from kgen.errors import KgenError, KgenWarning, TensorError
from kgen.runtime.format_rules import Formats, by_pattern, read_rules
from kgen.runtime.formats import WeightFormat
from kgen.spec.document import brief, suggest
from kgen.torch import floats
from kgen.torch.calibration import calibrate
from kgen.torch.linear import SOURCE, Linear
from kgen.torch.state import DESCRIPTION
from kgen.torch.stored import Stored
from kgen.torch.watched import can_watch

_SKIPPED, _EMBEDDING = "it is skipped", "it is an embedding"
_MOST_NAMED = 3


class Replaced(list[str]):
    """The names of the linears that were replaced. `left` has the weights that are still floats, each with why.

    `bits_per_weight` is what the replaced weights take, with their scales and any padding.
    """

    def __init__(self, names: Iterable[str] = ()) -> None:
        super().__init__(names)
        self.left: dict[str, str] = {}
        self.bits_per_weight = 0.0


def replace_linears(
    model: nn.Module, format: Formats, *, a8: bool = False, skip: str | Iterable[str] = (), calibration: Any = None
) -> Replaced:
    """Quantizes every `torch.nn.Linear` inside `model`, in place, and returns their names.

    `format` is one for all, or a mapping from patterns of names to formats, in which "*" is the default. `calibration`
    has inputs that the model is run on, so that each linear is quantized for what reaches it.

    `skip` has patterns of names to leave, such as "lm_head" or "*.gate". Subclasses of `torch.nn.Linear` are left too,
    since they may compute something else. If one module cannot be quantized, none is replaced. A warning says how much
    is left in float that `skip` does not name.
    """
    if not isinstance(model, nn.Module) or type_before_parametrizations(model) is nn.Linear:
        raise KgenError("replace_linears changes the modules inside a model. For one alone, use Linear.from_float")
    modules = dict(model.named_modules(remove_duplicate=False))
    skipped = _skipped(model, [skip] if isinstance(skip, str) else skip)
    formats = _formats(format, [name for name, module in modules.items() if isinstance(module, nn.Linear)])
    skipped |= {name for name, weights in formats.items() if not isinstance(weights, WeightFormat)}
    linears = {name: m for name, m in modules.items() if isinstance(m, nn.Linear) and name not in skipped}
    ties = _Ties(model)
    reasons = {name: reason for name, linear in linears.items() if (reason := _reason_to_leave(linear, ties))}
    linears = {name: linear for name, linear in linears.items() if name not in reasons}

    made: dict[nn.Linear, Linear] = {}  # a module that is used twice stays one
    by_weight: dict[str, Linear] = {}
    for name, linear in linears.items():
        try:
            if linear not in made:
                made[linear] = _stand_in(linear, formats[name], a8, ties, linears, by_weight)
        except TensorError as error:
            raise TensorError(f"{name}: {error}") from None
    users: dict[Stored, dict[nn.Linear, str]] = defaultdict(dict)
    for name, linear in linears.items():
        users[made[linear]._packed.stored].setdefault(linear, name)
    if calibration is not None and (unreached := calibrate(model, users, calibration)):
        more = f" and {len(unreached) - 1} more" * (len(unreached) > 1)
        message = f"no calibration input reached {unreached[0]}{more}, so there every column counted alike"
        warnings.warn(message, KgenWarning, stacklevel=2)
    for linear, module in made.items():
        floats.hand_over_hooks(linear, module)
    for name, linear in linears.items():
        parent, _, child = name.rpartition(".")
        setattr(modules[parent], child, made[linear])

    replaced = Replaced(linears)
    left = _float_weights(model)
    replaced.left = {name: _why_left(name, modules, skipped, reasons) for name in left}
    quantized = sum(module.in_features * module.out_features for module in by_weight.values())
    size = sum(tensor.nbytes for stored in users for key, tensor in stored.tensors.items() if key != DESCRIPTION)
    replaced.bits_per_weight = 8 * size / max(quantized, 1)
    _warn(replaced.left, left, quantized)
    return replaced


def _formats(given: Formats, names: list[str]) -> dict[str, Any]:
    """For each linear its format, or anything else if it stays in float."""
    rules = read_rules(given)
    if len(defaults := [rule.encoding for rule in rules if rule.pattern is None]) > 1 or not rules:
        raise KgenError("replace_linears takes one format, or a mapping from patterns of names to formats")
    return dict.fromkeys(names, defaults[0] if defaults else None) | by_pattern(rules, names, "linear of the model")


def _skipped(model: nn.Module, patterns: Iterable[str]) -> set[str]:
    """The names of the linears and of the other weights that the patterns match, or that lie in a module they match."""
    known = [name for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, nn.Linear)]
    others = [name for name in _float_weights(model) if name.rpartition(".")[0] not in known]
    skipped = set()
    for pattern in patterns:
        matched = {name for name in known if fnmatchcase(name, pattern) or name.startswith(f"{pattern}.")}
        matched |= {name for name in others if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not matched:
            raise KgenError(f"no linear of the model matches {brief(pattern)}. {suggest(pattern, known)}")
        skipped |= matched
    return skipped


class _Ties:
    """Which of a model's parameters and buffers are one tensor, or lie in the same memory."""

    def __init__(self, model: nn.Module) -> None:
        named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
        self.tensors: dict[str, Tensor] = dict(named)
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._groups: dict[int, list[str]] = defaultdict(list)  # by the id of a tensor
        group: list[str] = []
        device, end = "", 0
        for (where, first, last), name in sorted((_span(tensor), name) for name, tensor in named):
            if where != device or first >= end:
                group, device, end = [], where, last
            group.append(name)
            self._groups[id(self.tensors[name])], end = group, max(end, last)

    def names(self, tensor: Tensor) -> list[str]:
        """Its own too."""
        return self._groups[id(tensor)]

    def is_shared(self, tensor: Tensor, linear: nn.Module) -> bool:
        inside = set(linear.modules())
        return any(self._modules[name.rpartition(".")[0]] not in inside for name in self.names(tensor))


def _span(tensor: Tensor) -> tuple[str, int, int]:
    """Its device and its range of addresses. A tensor with no plain memory overlaps only itself."""
    if nn.parameter.is_lazy(tensor) or not torch._C._has_storage(tensor) or not tensor.data_ptr():
        return "", id(tensor), id(tensor) + 1
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    return str(tensor.device), tensor.data_ptr(), tensor.data_ptr() + reach * tensor.itemsize


def _reason_to_leave(linear: nn.Linear, ties: _Ties) -> str | None:
    if (kind := type_before_parametrizations(linear)) is not nn.Linear:
        return f"{kind.__name__} is a subclass of nn.Linear"
    if floats.has_custom_parametrization(linear):
        return "it has a parametrization that is not PyTorch's"
    weight, bias = (linear._parameters.get(name) for name in ("weight", "bias"))
    for tensor in floats.ingredients(linear):
        if tensor is bias or not ties.is_shared(tensor, linear):
            continue
        if tensor is not weight:
            return "it is computed from a parameter that another module shares"
        views = {(_span(t), t.shape, t.stride()) for t in map(ties.tensors.__getitem__, ties.names(tensor))}
        if len(views) > 1 or not all(can_watch(ties.tensors[name]) for name in ties.names(tensor)):
            return "it shares memory with another tensor, whose changes kgen could not follow"
        if torch.__version__ < "2.8":  # whose compiler cannot trace a parameter that is watched
            return "it is tied to another module, which needs PyTorch 2.8"
    return floats.obstacle(linear)


def _stand_in(
    linear: nn.Linear,
    weights: WeightFormat,
    a8: bool,
    ties: _Ties,
    linears: dict[str, nn.Linear],
    by_weight: dict[str, Linear],
) -> Linear:
    """Linears that share a weight share its codes. If a module that stays shares it, they follow its floats."""
    weight, bias = floats.present_tensors(linear)
    module = Linear._like(linear, weight, bias, weights, a8)
    if (own_bias := linear._parameters.get("bias")) is not None and ties.is_shared(own_bias, linear):
        module.bias = own_bias
    names = ties.names(weight) if weight is linear._parameters.get("weight") else []
    staying = [name for name in names if name.rpartition(".")[0] not in linears]
    first = by_weight.setdefault(names[0] if names else str(id(linear)), module)
    if staying:
        module.weight = ties.tensors[staying[0]]  # type: ignore[misc]
    elif first is not module:
        module.weight = first.weight  # type: ignore[misc]
    else:
        module._quantize(weight)
    return module


def _float_weights(model: nn.Module) -> dict[str, int]:
    """The sizes of its matrices and filters, each under its first name."""
    found: dict[int, tuple[str, int]] = {}
    for name, tensor in model.named_parameters(remove_duplicate=False):
        is_weight = not nn.parameter.is_lazy(tensor) and tensor.is_floating_point() and tensor.ndim > 1
        if is_weight and name.rpartition(".")[2] != SOURCE:
            found.setdefault(id(tensor), (name, tensor.numel()))
    return dict(found.values())


def _why_left(name: str, modules: dict[str, nn.Module], skipped: set[str], reasons: dict[str, str]) -> str:
    path = name.rpartition(".")[0]
    owner = path.partition(".parametrizations.")[0]
    if name in skipped or owner in skipped:
        return _SKIPPED
    if isinstance(modules[owner], nn.Embedding | nn.EmbeddingBag):
        return _EMBEDDING
    return reasons.get(owner) or f"{type(modules[owner]).__name__} is not an nn.Linear"


def _warn(reasons: dict[str, str], sizes: dict[str, int], quantized: int) -> None:
    """Embeddings are expected to stay, unless they are most of the model."""
    unasked = sorted((name for name in sizes if reasons[name] != _SKIPPED), key=lambda name: -sizes[name])
    left = sum(sizes[name] for name in unasked)
    if left <= quantized and all(reasons[name] == _EMBEDDING for name in unasked):
        return
    by_reason: dict[str, list[str]] = defaultdict(list)
    for name in unasked:
        by_reason[reasons[name]].append(name)
    kinds = [
        f"{names[0]}{f' and {len(names) - 1} more' if names[1:] else ''} ({reason})"
        for reason, names in list(by_reason.items())[:_MOST_NAMED]
    ]
    share = left / max(quantized + sum(sizes.values()), 1)
    message = f"replace_linears left {share:.0%} of the model's weights in float: {'; '.join(kinds)}"
    warnings.warn(f"{message}. Its result's `left` has them all, and `skip` accepts them", KgenWarning, stacklevel=3)
