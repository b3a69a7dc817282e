"""Keeps decoded kernels on disk, keyed by their PTX and by the decoder's own source."""

import functools
import json
import tempfile
from pathlib import Path

from ..cache import cache_folder, digest, sources
from .kernel import Kernel, decode_kernel
from .module import Entry, PtxModule


@functools.cache
def _decoder_version() -> str:
    return digest(sources("codes.py", "ptx/*.py"))


def load_kernel(module: PtxModule, entry: Entry) -> Kernel:
    path = cache_folder() / f"kernels-{_decoder_version()}" / f"{digest([module.text, entry.name])}.json"
    if path.exists():
        return Kernel(**json.loads(path.read_text()))
    kernel = decode_kernel(module, entry)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as staged:
        staged.write(json.dumps(vars(kernel), separators=(",", ":")))
    Path(staged.name).replace(path)
    return kernel
