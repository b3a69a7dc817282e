"""Nests on a GPU: the ways to run a geometry, and their launches."""

from kgen.schedule.cuda.nests.candidates import nest_candidates, usual_nest_kernels
from kgen.schedule.cuda.nests.problem import NestProblem, nest_slack
from kgen.schedule.cuda.nests.steps import nest_steps

__all__ = ["NestProblem", "nest_candidates", "nest_slack", "nest_steps", "usual_nest_kernels"]
