"""Runs a float model on sample inputs, and quantizes its linears again for what reaches them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kgen.errors import KgenError, TensorError
from kgen.runtime.quantizer.calibration import Goal, InputStatistics, best_damping, calibrated, fitted_count
from kgen.torch import floats, state
from kgen.torch.stored import Stored

Users = Mapping[Stored, Mapping[nn.Linear, str]]  # the float linears that each stands for, with their names

_MOST_HELD_OUT = 2048  # rows
_BYTES_AT_ONCE = 2 << 30  # of statistics. For more, the model is run again


class _Collector:
    """Sums X' X, but for the latest rows, some of which will be held out."""

    def __init__(self, k: int) -> None:
        self.gram, self.latest, self.count = torch.zeros(k, k, dtype=torch.float32), torch.empty(0, k), 0

    def add(self, rows: Tensor) -> None:
        self.latest, self.count = torch.cat([self.latest, rows.to("cpu", torch.float32)]), self.count + len(rows)
        self._keep(_MOST_HELD_OUT)

    def _keep(self, count: int) -> None:
        fitted = self.latest[: max(len(self.latest) - count, 0)]
        self.gram.addmm_(fitted.T, fitted)
        self.latest = self.latest[len(fitted) :].clone()

    def statistics(self, padding: int) -> InputStatistics:
        self._keep(self.count - fitted_count(self.count))
        gram, held_out = self.gram.numpy(), self.latest.numpy()
        return InputStatistics(np.pad(gram, (0, padding)), np.pad(held_out, ((0, 0), (0, padding))))


def calibrate(model: nn.Module, users: Users, samples: Any) -> list[str]:
    """Gives the names of the linears that no sample reached, which stay as they were quantized."""
    batches = [samples] if isinstance(samples, Tensor | Mapping) or not isinstance(samples, Iterable) else list(samples)
    if not batches or not all(isinstance(batch, Tensor | Mapping | tuple | list) for batch in batches):
        raise KgenError(
            "calibration takes one or more inputs of the model: each a tensor, a tuple of arguments, or a mapping of "
            "them by name, as a tokenizer returns"
        )
    unreached = []
    for group in _groups(users):
        for stored, collector in _collected(model, {stored: users[stored] for stored in group}, batches).items():
            (linear, name), *_ = users[stored].items()
            if not collector.count:
                unreached.append(name)
                continue
            assert stored.op.format is not None
            padding, weight = -stored.in_features % stored.op.format.weights, floats.present_tensors(linear)[0]
            values = np.pad(weight.detach().to("cpu", torch.float32).numpy(), ((0, 0), (0, padding)))
            inputs, goals = collector.statistics(padding), [Goal(stored.op.format, values)]
            try:
                (blocks,) = calibrated(inputs, goals, best_damping(inputs, goals))
            except TensorError as error:
                raise TensorError(f"{name}: {error}") from None
            stored.load(state.stored_weights(stored.op.w, blocks), is_assigned=True)
    return unreached


def _groups(users: Users) -> Iterator[list[Stored]]:
    group, held = list[Stored](), 0
    for stored in users:
        size = 4 * stored.in_features * (stored.in_features + _MOST_HELD_OUT)
        if group and held + size > _BYTES_AT_ONCE:
            yield group
            group, held = [], 0
        group, held = [*group, stored], held + size
    yield from [group] if group else []


@torch.no_grad()
def _collected(model: nn.Module, users: Users, batches: Sequence[Any]) -> dict[Stored, _Collector]:
    """In evaluation mode. Positions that an `attention_mask` marks as padding are left out."""
    collectors = {stored: _Collector(stored.in_features) for stored in users}
    by_linear = {linear: collectors[stored] for stored, linears in users.items() for linear in linears}
    mask: Any = None

    def collect(linear: nn.Linear, arguments: tuple, keywords: dict) -> None:
        x = arguments[0] if arguments else keywords["input"]
        is_masked = isinstance(mask, Tensor) and mask.shape == x.shape[:-1]
        by_linear[linear].add(x[mask.bool()] if is_masked else x.reshape(-1, x.shape[-1]))

    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            module.training = False
        for linear in by_linear:
            undo.enter_context(linear.register_forward_pre_hook(collect, with_kwargs=True))
        for batch in batches:
            mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
            model(**batch) if isinstance(batch, Mapping) else model(*([batch] if isinstance(batch, Tensor) else batch))
    return collectors
