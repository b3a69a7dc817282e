"""The quantizer that transformers calls for a checkpoint whose `quant_method` is kgen. Importing this registers it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from kgen.errors import KgenError

_METHOD = "kgen"


@register_quantization_config(_METHOD)
class KgenConfig(QuantizationConfigMixin):
    """The keys of `quantization_config`, which are checked when the weights are read."""

    def __init__(self, **keys: Any) -> None:
        vars(self).update(keys, quant_method=_METHOD)


@register_quantizer(_METHOD)
class KgenQuantizer(HfQuantizer):
    """transformers loads the floats. kgen then reads the quantized tensors, and puts its modules in their places."""

    requires_calibration = True  # which means that it only loads what is quantized already
    is_trainable = False  # type: ignore[assignment]
    state: dict[str, Tensor] | None = None  # while the model is saved

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **given: Any) -> None:
        from kgen.torch.pretrained.loading import QuantizedPlaces

        if not given.get("checkpoint_files"):
            raise KgenError("a checkpoint of kgen's loads from its folder, not from a state_dict")
        files = [Path(file) for file in given["checkpoint_files"]]
        self._places = QuantizedPlaces(model, files, self.quantization_config.to_dict())

    def _process_model_after_weight_loading(self, model: Any, **given: Any) -> Any:
        vars(self).pop("_places").fill(model)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        return self.state, {}


@contextmanager
def saving(model: Any) -> Iterator[None]:
    """Within it, the model describes and gives its weights as a checkpoint of kgen's has them."""
    from kgen.torch.pretrained.saving import checkpoint_of

    if not isinstance(getattr(model, "hf_quantizer", None), KgenQuantizer | None):
        raise KgenError("this model has modules of kgen's and of another quantizer, which no checkpoint can hold")
    keys, state = checkpoint_of(model)
    quantizer = KgenQuantizer(config := KgenConfig(**keys))
    quantizer.state = state
    # With no conversions, the tensors keep the names that the config gives them.
    changes: list[tuple[Any, str, Any]] = [(model, "hf_quantizer", quantizer), (model, "_weight_conversions", [])]
    with ExitStack() as undo:
        for owner, name, value in (*changes, (model.config, "quantization_config", config)):
            members = vars(owner)
            if name in members:
                undo.callback(members.__setitem__, name, members[name])
            else:
                undo.callback(members.pop, name)
            members[name] = value
        yield
