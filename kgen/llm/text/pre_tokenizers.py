"""How byte-level BPE vocabularies split a text into words, by the names in GGUF's `tokenizer.ggml.pre`."""

from typing import Any, NamedTuple

from kgen.llm.extra import library


class Splitting(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that those before it left
    whole_words: bool = False  # a word that is a token is not merged from its bytes
    adds_bos: bool = False  # unless the file says


_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_letters(digits: str, marks: str = r"[^\s\p{L}\p{N}]+[\r\n]*") -> str:
    return rf"{_ENDINGS}|{_LEAD}\p{{L}}+|{digits}| ?{marks}|{_SPACES}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_FAMILIES = {
    "gpt-2 phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum": Splitting((_GPT_2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Splitting((_DIGIT, _GPT_2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2": Splitting((_by_letters(_DIGITS),), True, True),
    "dbrx smaug-bpe chatglm-bpe": Splitting((_by_letters(_DIGITS),)),
    "glm4 glm5": Splitting((_by_letters(_DIGITS),), True),
    "qwen2 deepseek-r1-qwen stablelm2 hunyuan solar-open megrez kormo grok-2": Splitting((_by_letters(_DIGIT),)),
    "qwen35": Splitting(
        (rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",)
    ),
    "seed-coder": Splitting((_by_letters(_DIGIT, r"[^\s\p{L}\p{N}\r\n]+"),)),
    "tekken pixtral": Splitting((_by_case(_DIGIT),), True, True),
    "gpt-4o llama4 minimax-m2": Splitting((_by_case(_DIGITS, f"{_ENDINGS}?"),)),
    "deepseek-coder": Splitting(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", _DIGIT)
    ),
    "falcon": Splitting((r"[\p{P}$+<=>^~|`]+", _GPT_2, "[0-9]{3}")),
    "bloom poro-chat gpt3-finnish": Splitting((" ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+",)),
    "default": Splitting((r"[\p{P}$+<=>^~|]+", _GPT_2, r"\p{N}+", "[0-9]{3}")),
}
SPLITTINGS = {name: splitting for names, splitting in _FAMILIES.items() for name in names.split()}


def pre_tokenizer(splitting: Splitting) -> Any:
    tokenizers = library("tokenizers")
    steps = tokenizers.pre_tokenizers
    splits = [steps.Split(tokenizers.Regex(pattern), "isolated") for pattern in splitting.patterns]
    return steps.Sequence([*splits, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
