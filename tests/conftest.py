import importlib
import os
import sys
import tempfile

import hypothesis

from kgen.runtime.c import backend

_cache = tempfile.TemporaryDirectory(prefix="kgen-tests-")
os.environ["KGEN_CACHE"] = os.environ.setdefault("KGEN_TEST_CACHE", _cache.name)
os.environ.pop("KGEN_PATH", None)

# These tests hold each kernel against the reference themselves. `test_c_isas.py` tries the check that users get.
backend.CheckingBackend.check = lambda *_: None
if os.environ.get("KGEN_TEST_ISA"):
    importlib.import_module("cpu_targets")

collect_ignore = [] if sys.platform == "linux" else ["cuda", "gpu_model"]  # they need NVIDIA's packages

hypothesis.settings.register_profile("kgen", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("kgen")
