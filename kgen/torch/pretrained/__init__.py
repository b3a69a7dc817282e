"""Lets transformers load and save kgen's checkpoints. Nothing of it is imported here: this waits until it is."""

import importlib.util
import sys
from collections.abc import Sequence
from functools import wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from kgen.errors import KgenError
from kgen.torch.layer import Layer

_MODELS = "transformers.modeling_utils"


def register_with_transformers() -> None:
    if _MODELS in sys.modules:
        _register(sys.modules[_MODELS])
    else:
        sys.meta_path.insert(0, _ImportWatcher())


class _ImportWatcher:
    """Finds that module as the other finders do, and has its loader register kgen once it has run it."""

    _is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _MODELS or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            run = spec.loader.exec_module

            def run_and_register(module: ModuleType) -> None:
                run(module)
                if module.__name__ == _MODELS:  # one loader may serve a whole archive
                    _register(module)

            spec.loader.exec_module = run_and_register
        return spec


def _register(models: Any) -> None:
    """kgen's modules can be put anywhere in a model without its knowing, so `save_pretrained` has to look for them."""
    save = models.PreTrainedModel.save_pretrained
    if is_supported := int(sys.modules["transformers"].__version__.partition(".")[0]) >= 5:
        from kgen.torch.pretrained.quantizer import saving

    @wraps(save)
    def save_pretrained(model: Any, *arguments: Any, **keywords: Any) -> Any:
        if not any(isinstance(module, Layer) for module in model.modules()):
            return save(model, *arguments, **keywords)
        if not is_supported:
            raise KgenError("saving a model with kgen's modules needs transformers 5. Upgrade it")
        with saving(model):
            return save(model, *arguments, **keywords)

    models.PreTrainedModel.save_pretrained = save_pretrained
