"""The target "cuda"."""

from kgen.emitters.cuda.families import DENSE, STRIDED, UNPACK, CudaFamily
from kgen.emitters.target import Target
from kgen.schedule.cuda import describe

TARGET = Target[CudaFamily](
    name="cuda", runs=("cuda",), families=(DENSE, STRIDED, UNPACK), can_save=True, describe=describe
)
