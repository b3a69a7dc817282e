"""Every function of a fusion gives the reference's bits in C."""

import numpy as np
import pytest
from op_specs import elementwise

from kgen.runtime import dispatch


@pytest.mark.parametrize("target", ["c", "c:portable"])
@pytest.mark.parametrize("fusion", ["sqrt(x) + log(x)", "where(x <= 1, exp(x), erf(x) - floor(x))", "pow(x, x)"])
def test_an_elementwise_op_has_them(fusion, target):
    sizes = np.concatenate([np.geomspace(1e-44, 3e38, 300), np.arange(0, 9, 0.25), [np.inf, np.nan]])
    op, tensors = elementwise(fusion=fusion), {"x": np.stack([sizes, -sizes]).astype("f4")}
    np.testing.assert_array_equal(dispatch(op, tensors, target=target), dispatch(op, tensors, target="reference"))
