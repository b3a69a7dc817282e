"""Follows docs/new-format.md, from an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "new-format.md"


def test_the_page_works_and_shows_what_is_printed(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    printed = ""
    for language, text in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
        if language == "yaml":
            (tmp_path / "tri3.yaml").write_text(text)
        elif language == "text":
            for line in text.splitlines():
                assert " ".join(line.split()) in " ".join(printed.split())
        else:
            command = ["sh", "-ec", text] if language == "sh" else [sys.executable, "-c", text]
            done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            printed = done.stdout
    assert re.search(r"linear_tri3_a8 .* \d+\.\d+ [um]?s ", printed)
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")
