"""The libraries of the extra `llm`, which are imported only when text or the hub is needed."""

import importlib
from typing import Any

from kgen.errors import KgenError


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise KgenError(f"this needs the {name} package. Install it: pip install 'kgen[llm]'") from None
