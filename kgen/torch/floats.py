"""What a `torch.nn.Linear` computes with, and what else it holds that its stand-in must take over."""

import copy
import re
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

_PLAIN = frozenset(vars(nn.Module()))
_HOOKS = tuple(name for name, value in vars(nn.Module()).items() if "hooks" in name and isinstance(value, dict))
_RECOMPUTING = (prune.BasePruningMethod, WeightNorm, SpectralNorm)  # hooks that set the weight before each call
# The weight and the bias, and what those hooks and parametrizations compute them from.
_QUANTIZED = re.compile(r"(weight|bias)(_(orig|mask|g|v|u))*|parametrizations")


def obstacle(linear: nn.Linear) -> str | None:
    """Why quantizing its weight would not give a module that computes the same."""
    if type(linear).forward is not nn.Linear.forward or "forward" in vars(linear):
        return "it has a forward of its own"
    if isinstance(linear._parameters.get("weight"), nn.UninitializedParameter):
        return "its weight is not initialized"
    recomputed = {getattr(hook, "_tensor_name", None) or hook.name for hook in _recomputing(linear)}
    for name in ("weight", "bias"):
        if vars(linear).get(name) is not None and name not in recomputed and linear._forward_pre_hooks:
            return f"its {name} is no parameter, and may be set by a hook"
    return None


def _recomputing(linear: nn.Linear) -> list[Any]:
    return [hook for hook in linear._forward_pre_hooks.values() if isinstance(hook, _RECOMPUTING)]


@torch.no_grad()
def present_tensors(linear: nn.Linear) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias that its next call would use. A pruned or normed one keeps those of its last call."""
    for hook in _recomputing(linear):
        hook(linear, ())
    return linear.weight, linear.bias


def ingredients(linear: nn.Linear) -> list[Tensor]:
    """The parameters that its weight and bias are, or are computed from."""
    return [tensor for name, tensor in linear.named_parameters() if _QUANTIZED.fullmatch(name.partition(".")[0])]


def has_custom_parametrization(linear: nn.Linear) -> bool:
    """PyTorch's own depend on nothing but their parameters."""
    lists: Any = linear.parametrizations.values() if parametrize.is_parametrized(linear) else ()  # type: ignore[operator]
    return not all(_is_pytorchs(step) for steps in lists for step in steps)


def _is_pytorchs(hook: Any) -> bool:
    return isinstance(hook, _RECOMPUTING) or str(getattr(hook, "__module__", "")).startswith("torch.nn.utils.")


def copy_extras(linear: nn.Linear, module: nn.Module) -> None:
    """Its hooks, and whatever was added to it, which they may use. Pruning and norms are in the weights by now."""
    module.train(linear.training)
    module._is_full_backward_hook = linear._is_full_backward_hook
    for name in _HOOKS:
        hooks = ((key, hook) for key, hook in getattr(linear, name).items() if not _is_pytorchs(hook))
        getattr(module, name).update((key, _for_module(hook, module)) for key, hook in hooks)
    for kind in ("_parameters", "_buffers", "_modules"):
        getattr(module, kind).update(
            item for item in getattr(linear, kind).items() if not _QUANTIZED.fullmatch(item[0])
        )
    module._non_persistent_buffers_set |= linear._non_persistent_buffers_set
    for name, value in vars(linear).items():
        if not (name in _PLAIN or _QUANTIZED.fullmatch(name) or hasattr(module, name)):
            vars(module)[name] = value


def _for_module(hook: Any, module: nn.Module) -> Any:
    """A hook of `load_state_dict` holds its module."""
    if isinstance(hook, nn.modules.module._WrappedHook) and hook.with_module:
        hook = copy.copy(hook)
        hook.module = weakref.ref(module)
    return hook


def hand_over_hooks(linear: nn.Linear, module: nn.Module) -> None:
    """Gives the stand-in the very dicts that the hooks were registered in, so that their handles still remove them."""
    for name in _HOOKS:
        original = getattr(linear, name)
        setattr(linear, name, original.copy())
        original.clear()
        original.update(getattr(module, name))
        setattr(module, name, original)
