"""Renders a chat template, which is the model's text and not trusted.

Jinja's sandbox keeps it from Python's objects, but not from using up time and memory. A process of its own does.
"""

import json
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kgen.errors import ModelError

MOST_SECONDS = 5  # of a processor
MOST_MEMORY = 1 << 30
MOST_ADDED = 1 << 20  # characters beyond four times those that it is given

_RENDERER = Path(__file__).with_name("chat_process.py")


def render_chat(template: str, variables: Mapping[str, Any]) -> str:
    try:
        given = json.dumps(variables)
    except (TypeError, ValueError) as error:
        raise ModelError(f"messages and a template's variables must be what JSON can hold: {error}") from None
    limits = {"seconds": MOST_SECONDS, "memory": MOST_MEMORY, "characters": MOST_ADDED + 4 * len(given)}
    request = json.dumps({"path": [*map(str, sys.path)], "template": template, "variables": given, **limits})
    done = subprocess.run([sys.executable, "-I", "-S", _RENDERER], input=request, capture_output=True, text=True)
    if done.returncode < 0:
        raise ModelError(f"the chat template was stopped: it may run for {MOST_SECONDS} seconds")
    if done.returncode:
        raise ModelError(f"the chat template failed: {done.stderr.strip()[-300:]}")
    return str(json.loads(done.stdout))
