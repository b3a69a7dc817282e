"""Strided ops on a GPU: the ways to run a problem, and their launches."""

from kgen.emitters.cuda.schedule.strided.candidates import strided_candidates, usual_strided_kernels
from kgen.emitters.cuda.schedule.strided.problem import StridedCall, strided_tolerance
from kgen.emitters.cuda.schedule.strided.steps import strided_steps

__all__ = ["StridedCall", "strided_candidates", "strided_steps", "strided_tolerance", "usual_strided_kernels"]
