"""The program that `render_chat` starts. It imports nothing of kgen, so that it starts quickly."""

import json
import resource
import sys
import time
from contextlib import suppress
from typing import Any


def render(template: str, variables: dict[str, Any], most_characters: int) -> str:
    """With the options, functions and tags that transformers gives a template."""
    import jinja2.ext
    import jinja2.sandbox

    class GenerationTag(jinja2.ext.Extension):
        """It marks the assistant's words for training, and changes no text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def raise_exception(message: object) -> None:
        raise jinja2.TemplateError(str(message))

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    environment.globals.update(raise_exception=raise_exception, strftime_now=time.strftime, tools=None, documents=None)
    pieces, length = [], 0
    for piece in environment.from_string(template).generate(variables):
        if (length := length + len(piece)) > most_characters:
            raise ValueError(f"it wrote more than {most_characters:,} characters")
        pieces.append(piece)
    return "".join(pieces)


def main() -> None:
    request = json.load(sys.stdin)
    sys.path[:] = request["path"]
    limits = {resource.RLIMIT_CPU: request["seconds"], resource.RLIMIT_AS: request["memory"], resource.RLIMIT_CORE: 0}
    for kind, limit in limits.items():
        with suppress(ValueError):  # a lower limit holds already
            resource.setrlimit(kind, (limit, limit))
    try:
        print(json.dumps(render(request["template"], json.loads(request["variables"]), request["characters"])))
    except MemoryError:
        sys.exit(f"it needs more than {request['memory']:,} bytes of memory")
    except Exception as error:
        sys.exit(ascii(str(error)[:280])[1:-1])


if __name__ == "__main__":
    main()
