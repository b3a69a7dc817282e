"""Any kind of op takes any encoding on the GPU too."""

import pytest
from encoding_cases import CASES
from random_ops import check_drawn


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_from_yaml_alone(case):
    case("cuda")


@pytest.mark.parametrize("seed", range(3))
def test_drawn_ops(seed):
    check_drawn(seed, "cuda")
