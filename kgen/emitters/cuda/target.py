"""The target "cuda"."""

from kgen.emitters.cuda.families import ATTENTION, DENSE, FUSED, STRIDED, UNPACK, CudaFamily, fuses
from kgen.emitters.cuda.schedule import describe
from kgen.emitters.cuda.shared_rows import CudaSharedRowsFamily
from kgen.emitters.target import Target

TARGET = Target[CudaFamily](
    name="cuda",
    runs=("cuda",),
    families=(ATTENTION, DENSE, FUSED, STRIDED, UNPACK, CudaSharedRowsFamily()),
    compiler="nvrtc",
    build_rules="nvrtc",
    on_gpu=True,
    can_save=True,
    describe=describe,
    fuses=fuses,
)
