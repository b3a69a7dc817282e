"""Finds the module of a transformers model that each quantized tensor belongs to, and puts kgen's in its place."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from kgen.errors import ModelError
from kgen.ir.op import Op
from kgen.llm.checkpoints import StoredTensor, stack
from kgen.llm.checkpoints.schemes import stored_tensors
from kgen.llm.checkpoints.schemes.own import A8, own
from kgen.llm.checkpoints.schemes.settings import SchemeSettings
from kgen.ops.library import op_for_format
from kgen.runtime.formats import WeightFormat
from kgen.runtime.safetensors_file import read_safetensors
from kgen.spec.format_arrays import array_order
from kgen.torch import floats, state
from kgen.torch.layer import Layer
from kgen.torch.linear import SOURCE, Linear
from kgen.torch.pretrained.modules import Embedding, FloatExperts, GatedExperts

_EXPERTS = ("gate_up_proj", "down_proj")  # the parameters of a module of experts

Pieces = list[list[StoredTensor]]  # of one parameter: ranges of its rows, each as one tensor or one for each expert


class QuantizedPlaces:
    """Making one hides those parameters from transformers, which would otherwise draw random values for them."""

    def __init__(self, model: Any, files: Sequence[Path], keys: Mapping[str, Any]) -> None:
        folder, self._keys = files[0].parent, keys
        scheme = own(SchemeSettings(f"{folder}: quantization_config.", keys))
        arrays = {name: array for file in files for name, array in read_safetensors(file).items()}
        tensors = stored_tensors(folder, scheme, arrays)
        if missing := [name for name in keys["tensors"] if name not in tensors or not tensors[name].format]:
            raise ModelError(f"{folder} lacks the arrays of {missing[0]}, which its config.json declares")
        found = _by_parameter(model, tensors)
        modules = {name.rpartition(".")[0] for name, pieces in found.items() if any(each[0].format for each in pieces)}
        self._pieces = {
            name: pieces
            for name, pieces in found.items()
            if name.rpartition(".")[0] in modules and name.rpartition(".")[2] in ("weight", *_EXPERTS)
        }
        self._ties = dict(model.all_tied_weights_keys)
        for target, source in self._ties.items():
            if source in self._pieces and target not in found:
                self._pieces[target] = self._pieces[source]
        self._untie(model)
        for name in self._pieces:
            path, _, leaf = name.rpartition(".")
            module = model.get_submodule(path)
            vars(module)[leaf] = module._parameters.pop(leaf).detach()
        if strays := modules - {name.rpartition(".")[0] for name in self._pieces}:
            raise ModelError(f"{min(strays)} is quantized, but is no linear, embedding or experts that kgen can run")
        parts = {part for tensor in tensors.values() if tensor.format for part in array_order(tensor.format)}
        leaves = "|".join(["weight", *_EXPERTS])
        ignored = [rf"\.({leaves})_{re.escape(part)}$" for part in parts]
        ignored += [f"{re.escape(name)}$" for name in self._pieces]  # floats beside quantized experts
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ignored}

    def _untie(self, model: Any) -> None:
        """transformers can tie only parameters. A head shares a quantized embedding's arrays instead."""
        for (path, owner), member in product(model.named_modules(), ("all_tied_weights_keys", "_tied_weights_keys")):
            if isinstance(ties := getattr(owner, member, None), dict):
                hidden = {name.removeprefix(f"{path}.") for name in self._pieces}
                setattr(owner, member, dict(pair for pair in ties.items() if hidden.isdisjoint(pair)))

    def fill(self, model: Any) -> None:
        if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
            raise ModelError("a checkpoint of kgen's loads onto one device. Give device_map only that one")
        placement = {"device": model.device, "dtype": model.config.dtype}
        for path in dict.fromkeys(name.rpartition(".")[0] for name in self._pieces):
            old = model.get_submodule(path)
            new = (self._matrix if f"{path}.weight" in self._pieces else self._experts)(path, old, placement)
            model.set_submodule(path, new.train(old.training))
        for target, source in self._ties.items():
            head, table = (model.get_submodule(name.rpartition(".")[0]) for name in (target, source))
            if isinstance(head, Linear) and source not in self._pieces:  # as after `replace_linears`
                head._parameters[SOURCE] = weight = model.get_parameter(source)
                head._packed.stored.stand_for(weight)
            elif isinstance(head, Linear) and self._pieces[target] is self._pieces[source] and not head._padding:
                head._packed.stored.load(table._packed.stored.tensors, is_assigned=True)

    def _wants_a8(self, tensor: StoredTensor) -> bool:
        return bool(self._keys["tensors"][tensor.name].get(A8, self._keys.get(A8)))

    def _matrix(self, path: str, old: Any, placement: Mapping[str, Any]) -> nn.Module:
        (tensor, *others), *more = self._pieces[f"{path}.weight"]
        fmt = tensor.format
        is_linear = isinstance(old, nn.Linear) and type(old).forward is nn.Linear.forward
        is_table = isinstance(old, nn.Embedding) and (type(old) is nn.Embedding or hasattr(old, "embed_scale"))
        if fmt is None or others or more or not (is_linear or is_table):
            raise ModelError(f"{tensor.name} is quantized, but kgen has no stand-in for a {type(old).__name__}")
        n, k = old.weight.shape
        if tensor.shape not in ((n, k), (n, k + is_linear * (-k % fmt.weights))):
            raise ModelError(f"{tensor.name} is {list(tensor.shape)}, but the config makes it {[n, k]}")
        new: Layer
        if is_table:
            new = Embedding(fmt, tensor.read(), old, **placement)
            floats.copy_extras(old, new)
        else:
            like = torch.empty((), **placement).expand(n, k)
            new = Linear._like(old, like, old.bias, WeightFormat(fmt), self._wants_a8(tensor))
            new._load(state.stored_weights(new._packed.stored.op.w, tensor.read()), is_assigned=True)
        tensor.release()
        return new

    def _experts(self, path: str, old: Any, placement: Mapping[str, Any]) -> nn.Module:
        first, last = (self._pieces.get(f"{path}.{leaf}", []) for leaf in _EXPERTS)
        is_odd = any(getattr(old, flag, True) for flag in ("has_bias", "is_transposed")) or not old.is_concatenated
        if is_odd or old._apply_gate.__name__ != "_default_apply_gate":
            raise ModelError(f"{path} is quantized, but kgen has no stand-in for a {type(old).__name__}")
        stacks = [each[0] if len(each[0].shape) > 2 else stack(each[0].name, each) for each in (*first, *last)]
        count, rows, k = old.gate_up_proj.shape
        wanted = [*[(count, rows // max(len(first), 1), k)] * len(first), tuple(old.down_proj.shape)]
        if not first or [tensor.shape for tensor in stacks] != wanted:
            raise ModelError(
                f"the tensors of {path} are {[t.shape for t in stacks]}, but the config makes them {wanted}"
            )
        matrices = [
            Layer(self._experts_op(tensor), {"w": tensor.read()}, **placement)
            if tensor.format
            else FloatExperts(torch.from_numpy(tensor.values()).to(**placement))
            for tensor in stacks
        ]
        return GatedExperts(matrices, [[tensor.name for tensor in each] for each in (*first, *last)], old)

    def _experts_op(self, tensor: StoredTensor) -> Op:
        assert tensor.format is not None
        return op_for_format("experts_F_a8" if self._wants_a8(tensor) else "experts_F", tensor.format)


def _by_parameter(model: Any, tensors: Mapping[str, StoredTensor]) -> dict[str, Pieces]:
    """By transformers' own rules for renaming and stacking. Those that the model has no use for are left out."""
    rules, wanted = get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    order = [pattern for converter in converters for pattern in converter.source_patterns]
    found: dict[str, dict[int, list[StoredTensor]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(tensors, key=dot_natural_key):
        target, pattern = name, None
        if name not in wanted:
            target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, wanted)
        if target in wanted:
            found[target][order.index(pattern) if pattern else 0].append(tensors[name])
    return {target: [pieces[index] for index in sorted(pieces)] for target, pieces in found.items()}
