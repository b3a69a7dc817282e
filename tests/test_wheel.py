import tomllib
import zipfile

from commands import ROOT, finish, start
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

RUN = """
import kgen
from kgen.cli.main import main

print(kgen.__file__, kgen.load_format("q4_k"))
main(["bench", "linear_q8_0_a8", "--shape", "3x40x64"])
"""


def test_the_wheel_holds_every_file_and_works_away_from_the_checkout(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")
        held = {name for name in archive.namelist() if ".dist-info" not in name}

    def files(folder):
        paths = (path for path in (ROOT / folder).rglob("*") if path.is_file() and "__pycache__" not in path.parts)
        return {f"kgen/{path.relative_to(ROOT / folder)}" for path in paths}

    assert held == files("kgen") | {name.replace("kgen/", "kgen/specs/", 1) for name in files("specs")}
    assert "kgen = kgen.cli.main:main" in next(site.glob("*.dist-info/entry_points.txt")).read_text()
    out = finish(start("-c", RUN, cwd=tmp_path, PYTHONPATH=site))
    assert out.startswith(f"{site}/kgen/__init__.py <format q4_k") and "agrees with the reference" in out


def test_the_requirements_suit_macos_and_a_pytorch_of_either_cuda():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = [Requirement(text) for text in project["dependencies"]]
    optional = [Requirement(text) for extra in project["optional-dependencies"].values() for text in extra]
    nvidias = [requirement for requirement in needed + optional if requirement.name.startswith(("cuda", "nv"))]
    assert nvidias and not any(requirement.marker.evaluate({"sys_platform": "darwin"}) for requirement in nvidias)
    (bindings,) = (requirement for requirement in needed if requirement.name.startswith("cuda"))
    assert bindings.name == "cuda-bindings" and "12.9.4" in bindings.specifier and "13.0.3" in bindings.specifier
