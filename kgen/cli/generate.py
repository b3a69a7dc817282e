"""`kgen generate`."""

import codecs
import re
import sys
from typing import Annotated

import typer

from kgen.cli.terminal import counted, progress
from kgen.errors import KgenError
from kgen.llm import load
from kgen.llm.stored_model import open_stored
from kgen.llm.text.generation import MAX_TOKENS, Generation, Prompt
from kgen.llm.text.loading import load_tokenizer
from kgen.llm.text.sampling import Sampler

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which a terminal would act on
_ENDINGS = {"max_tokens": " Cut off by --max-tokens.", "context": " Cut off, since the context is full."}


def generate(
    model: Annotated[
        str, typer.Argument(help="A .gguf file, a checkpoint's folder, or a name on the Hugging Face hub.")
    ],
    prompt: Annotated[str, typer.Argument(help="What to ask; - reads it from standard input.")],
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens of the reply.")] = MAX_TOKENS,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0,
    top_p: Annotated[float, typer.Option(help="Samples from the likeliest tokens with this much probability.")] = 1,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeat.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="A text that ends the reply; may be repeated.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    chat: Annotated[
        bool | None, typer.Option(help="--no-chat continues the prompt. Default: chat if the model has a template.")
    ] = None,
    target: Annotated[str | None, typer.Option(help="c, cuda, or one instruction set, such as c:avx2.")] = None,
    a8: Annotated[bool, typer.Option(help="Whether activations may be quantized to 8 bits.")] = True,
    kv_cache: Annotated[str, typer.Option(help="A float type or a format.")] = "f16",
    context: Annotated[int | None, typer.Option(help="The most tokens in all. Default: the model's own.")] = None,
) -> None:
    """Streams a language model's reply, and then prints tokens a second."""
    sampler = Sampler(temperature, top_p, seed)
    if system is not None and chat is False:
        raise KgenError("--system is a message of a chat, so it does not go with --no-chat")
    text = _standard_input() if prompt == "-" else prompt
    given: Prompt = (
        text if system is None else [{"role": "system", "content": system}, {"role": "user", "content": text}]
    )
    stored = open_stored(model)
    tokenizer = load_tokenizer(stored.files)  # a model without one is refused before its weights are loaded
    with progress(logged=False) as show:
        lm = load(
            stored, target, a8, kv_cache, context, lambda done, total: show("Loading MB", done >> 20, total >> 20)
        )
    lm.tokenizer = tokenizer
    reply, encoding = Generation(lm, given, sampler, max_tokens, stop or (), chat), sys.stdout.encoding or "utf-8"
    try:
        for piece in reply:
            shown = _CONTROLS.sub("", piece) if sys.stdout.isatty() else piece
            print(shown.encode(encoding, "replace").decode(encoding), end="", flush=True)
    finally:
        print(flush=True)
    print(_speeds(reply), file=sys.stderr)


def _standard_input() -> str:
    """A file gives the same text whichever editor saved it."""
    data = sys.stdin.buffer.read()
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise KgenError(f"standard input is not UTF-8 text: {error.reason} at byte {error.start}") from None
    return text.replace("\r\n", "\n")


def _speeds(reply: Generation) -> str:
    read, written = len(reply.prompt_tokens), len(reply.tokens)
    text = f"Prompt: {counted(read, 'token')}, {read / reply.prompt_seconds:.1f} tokens a second. "
    rate = f", {(written - 1) / reply.decode_seconds:.1f} tokens a second" if written > 1 else ""
    return f"{text}Reply: {counted(written, 'token')}{rate}.{_ENDINGS.get(str(reply.ended_by), '')}"
