"""Follows docs/new-format.md, from an empty folder."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_llms
from tiny_tokenizers import TEXTS, byte_level, write_tokenizer

PAGE = Path(__file__).parents[2] / "docs" / "new-format.md"
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)


def run(command, folder):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_page_works_and_shows_what_is_printed(tmp_path):
    printed = ""
    for language, text in BLOCKS:
        if language == "yaml":
            (tmp_path / "tri3.yaml").write_text(text)
        elif language == "text":
            for line in text.splitlines():
                assert " ".join(line.split()) in " ".join(printed.split())
        elif language != "console":
            printed = run(["sh", "-ec", text] if language == "sh" else [sys.executable, "-c", text], tmp_path).stdout
    assert re.search(r"linear_tri3_a8 .* \d+\.\d+ [um]?s ", printed)
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_its_last_step_works_on_a_tiny_model(tmp_path):
    sizes, blocks = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 128}, dict(BLOCKS)
    folder = tiny_llms.write_checkpoint(tmp_path / "tiny", tiny_llms.random_weights(tiny_llms.CONFIG | sizes), **sizes)
    write_tokenizer(folder, byte_level())
    (tmp_path / "tri3.yaml").write_text(blocks["yaml"])
    for name in ("calibration.txt", "evaluation.txt"):
        (tmp_path / name).write_text("\n".join(TEXTS * 3), "utf-8")
    done = run(["sh", "-ec", re.sub(r"HuggingFaceTB/\S+", "tiny", blocks["console"])], tmp_path)
    assert re.search(r"down +tri3 +2 +3.375.*perplexity.*smollm2-tri3", done.stdout, re.DOTALL)
    assert "tokens a second" in done.stderr and (tmp_path / "quality.png").exists()
