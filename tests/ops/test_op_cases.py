"""The table of cases and the pitfalls, on the reference."""

import pytest
from op_cases import CASES, check
from op_pitfalls import PITFALLS
from op_specs import op_from

from kgen.ops.writer import op_text


@pytest.mark.parametrize("case", CASES, ids=str)
def test_packing_and_strides_change_nothing(case):
    check(case, "reference", every_choice=True)
    check(case, "reference", constants=False, strided=True, extreme=True)


def test_every_op_reads_back_from_its_text():
    for op in {case.op for case in CASES}:
        assert op_from(op_text(op)) == op


@pytest.mark.parametrize("pitfall", PITFALLS, ids=lambda pitfall: pitfall.__name__)
def test_pitfall(pitfall):
    pitfall("reference")
