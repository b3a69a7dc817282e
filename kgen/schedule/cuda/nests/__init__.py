"""Nests on a GPU: the ways to run a problem, and their launches."""

from kgen.schedule.cuda.nests.candidates import nest_candidates, usual_nest_kernels
from kgen.schedule.cuda.nests.problem import StridedCall, nest_tolerance
from kgen.schedule.cuda.nests.steps import nest_steps

__all__ = ["StridedCall", "nest_candidates", "nest_steps", "nest_tolerance", "usual_nest_kernels"]
