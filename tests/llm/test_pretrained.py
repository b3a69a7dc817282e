"""kgen's checkpoints in transformers, judged by transformers' own model with the decoded weights."""

import json
import subprocess
import sys

import numpy as np
import pytest
from model_folders import write_folder
from test_writers import UP, checkpoint

import kgen.llm
from kgen.errors import KgenError
from kgen.llm.checkpoints import open_model
from kgen.llm.stored_model import open_stored

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from kgen.torch import Layer, Linear, replace_linears  # noqa: E402

pytestmark = pytest.mark.slow

TOKENS = torch.arange(3, 27).reshape(2, 12)


def loaded(folder, **options):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values()), info
    return model


def logits(model):
    return model(TOKENS).logits.detach().float()


def decoded(folder):
    return {name: tensor.values() for name, tensor in open_model(folder).tensors.items()}


@pytest.mark.parametrize(
    ("model_type", "formats"),
    [
        ("llama", "q4_0"),
        ("gemma3_text", "q4_0"),
        ("phi3", ["q4_0", "*embed*=f32", "*down*=gptq(group=64)"]),
        ("qwen3_moe", "q4_0"),
        ("mixtral", ["q4_0", "*.w3=f32"]),
    ],
)
def test_a_folder_loads_runs_and_is_saved_again(tmp_path, model_type, formats):
    folder = kgen.llm.quantize(checkpoint(tmp_path / "source", model_type), tmp_path / "out", formats).path
    model, values = loaded(folder, dtype=torch.float32), decoded(folder)
    floats = loaded(write_folder(tmp_path / "floats", values, dict(open_model(folder).config)))
    torch.testing.assert_close(logits(model), logits(floats), atol=2e-4, rtol=2e-4)
    if isinstance(formats, str):
        assert not [name for name, each in model.named_parameters() if each.ndim > 1 and ".gate.w" not in name]
        assert torch.equal(model.get_input_embeddings().weight, floats.get_input_embeddings().weight)
    model.tie_weights()
    model.save_pretrained(tmp_path / "again", max_shard_size="60KB")
    assert torch.equal(logits(loaded(tmp_path / "again")), logits(model))
    again = decoded(tmp_path / "again")
    assert len(again) == len(values) and all(
        np.array_equal(again[name], values[name]) for name in again if name in values
    )
    assert len(open_stored(tmp_path / "again").layers) == 2


@pytest.mark.filterwarnings("ignore:replace_linears left")
@pytest.mark.parametrize("part", ["", "model.layers.0"])
@pytest.mark.parametrize("model_type", ["qwen2", "mixtral"])
def test_a_model_comes_back_after_replace_linears(tmp_path, model_type, part):
    model = loaded(checkpoint(tmp_path / "source", model_type))
    batches = None if part else [{"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS)}]
    formats = {"*": "q4_0", "*o_proj": "q4_k", "*k_proj": "f32"}
    replace_linears(model.get_submodule(part), formats, a8=True, calibration=batches)
    model.save_pretrained(tmp_path / "out")
    assert not hasattr(model.config, "quantization_config") and not hasattr(model, "hf_quantizer")
    back = loaded(tmp_path / "out")
    back.tie_weights()
    assert torch.equal(logits(back), logits(model))
    assert isinstance(back.model.layers[0].self_attn.q_proj, Linear)
    assert back.generate(TOKENS[:1], max_new_tokens=2, min_new_tokens=2).shape == (1, 14)


def test_other_classes_types_and_a8(tmp_path):
    folder = kgen.llm.quantize(checkpoint(tmp_path / "source", "llama"), tmp_path / "out", "q4_0").path
    exact, config = loaded(folder), transformers.AutoConfig.from_pretrained(folder)
    bare = transformers.AutoModel.from_pretrained(folder)
    assert torch.equal(bare(TOKENS).last_hidden_state, exact.model(TOKENS).last_hidden_state)
    config.quantization_config["a8"] = True
    pytest.importorskip("accelerate")  # for `device_map`
    quick = loaded(folder, config=config, dtype=torch.bfloat16, device_map="cpu")
    assert "linear_q4_0_a8" in repr(quick.lm_head) and quick(TOKENS).logits.dtype == torch.bfloat16
    assert (logits(quick) - logits(exact)).norm() < 0.05 * logits(exact).norm()


def test_what_cannot_come_back_is_refused(tmp_path):
    folder = kgen.llm.quantize(checkpoint(tmp_path / "source"), tmp_path / "out", {UP: "q4_0"}).path
    model, config = loaded(folder), json.loads((folder / "config.json").read_text())
    model.model.extra = Layer("quantize_i8_dynamic", {})
    with pytest.raises(KgenError, match=r"model\.extra is a kgen\.torch\.Layer"):
        model.save_pretrained(tmp_path / "again")
    entries = config["quantization_config"]["tensors"]
    entries[UP.replace("up", "gate")] = entries[UP]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(KgenError, match=r"lacks the arrays of model\.layers\.0\.mlp\.gate_proj"):
        loaded(folder)


def test_transformers_is_not_imported_until_the_user_does():
    program = (
        "import sys, kgen.torch; assert 'transformers' not in sys.modules;"
        "from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING as known;"
        "from transformers import PreTrainedModel; assert 'kgen' in known"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
