"""The numbers that the Python half and the C half share. `header` writes them for C."""

from enum import IntEnum, IntFlag, auto

POISON = 0x7FFF  # repeated, it reads as NaN in every float format and as a large integer
SHARED_BASE = 1024  # the driver keeps the first kibibyte of shared memory
TENSOR_MAP_MAGIC = 0x70616D726F736E65

OPERATIONS = """
    nop bra branch_index exit trap sleep clock mov pack unpack selp slct set setp testp cvt cvt_pack
    add sub add_sat sub_sat mul_lo mul_hi mul_wide mad_lo mad_hi mad_wide mul24 div rem abs neg min max sad dp4a dp2a
    and or xor not cnot shl shr shf popc clz brev bfind bfe bfi bmsk szext prmt lop3
    fadd fsub fmul fma fdiv fmin fmax fabs fneg copysign rcp sqrt rsqrt ex2 lg2 sin cos tanh
    ld st atom to_generic from_generic isspacep mapa dependency_wait dependency_trigger proxy_fence
    shfl vote redux elect activemask ldmatrix stmatrix movmatrix mma scaled_mma
    wgmma wgmma_fence wgmma_commit wgmma_wait
    warp_sync bar_sync bar_red bar_arrive cluster_arrive cluster_wait setmaxnreg
    mbarrier_init mbarrier_inval mbarrier_expect mbarrier_arrive mbarrier_wait
    cp_async cp_async_commit cp_async_wait cp_async_arrive bulk_load bulk_store bulk_prefetch tensor_load tensor_store
""".split()  # noqa: SIM905

# Unsigned, then signed, then float: the C half tells them apart by range.
TYPE_BITS = {
    "pred": 1,
    **{f"{kind}{bits}": bits for kind in "us" for bits in (4, 8, 16, 32, 64)},
    **{"e4m3": 8, "e5m2": 8, "f16": 16, "bf16": 16, "tf32": 32, "f32": 32, "f64": 64},
}
TYPES = {name: number for number, name in enumerate(TYPE_BITS)}

ROUNDINGS = ("rn", "rz", "rm", "rp", "rna")
COMBINES = ("add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas")
SHUFFLES = ("up", "down", "bfly", "idx")
VOTES = ("all", "any", "uni", "ballot")
PERMUTATIONS = ("free", "f4e", "b4e", "rc8", "ecl", "ecr", "rc16")
SCALED_TYPES = ("e4m3", "e5m2", "e3m2", "e2m3", "e2m1", "ue8m0", "ue4m3")  # of a block-scaled mma, and then its scales
CLASSES = ("finite", "infinite", "number", "notanumber", "normal", "subnormal")

# Special registers take a warp's first slots. Slot 0 receives results that nobody wants.
_VECTORS = ("tid", "ntid", "ctaid", "nctaid", "clusterid", "nclusterid", "cluster_ctaid", "cluster_nctaid")
SPECIALS = (
    "sink",
    *(f"{name}.{axis}" for name in _VECTORS for axis in "xyz"),
    *(f"lanemask_{relation}" for relation in ("eq", "lt", "le", "gt", "ge")),
    *("laneid", "warpid", "smid", "nsmid", "cluster_ctarank", "cluster_nctarank", "dynamic_smem_size"),
)


class Space(IntEnum):
    """Parameters and constants lie in global memory here."""

    GENERIC = 0
    GLOBAL = auto()
    SHARED = auto()
    CLUSTER = auto()
    LOCAL = auto()


class Outcome(IntFlag):
    LESS = auto()
    EQUAL = auto()
    GREATER = auto()
    UNORDERED = auto()


class Flag(IntFlag):
    NEGATED = auto()  # the guard is
    WHOLE_WARP = auto()  # no lane may have exited
    PACKED = auto()  # two values to a register
    POLL = auto()  # a load that a thread may spin on
    INTEGRAL = auto()  # rounds to a whole number
    PREDICATE = auto()  # the last operand of cp.async is one
    A_IN_REGISTERS = auto()
    CACHE_HINT = auto()
    MULTICAST = auto()
    LEFT = auto()
    # The rest are named after their PTX modifiers.
    FTZ = auto()
    SAT = auto()
    SATFINITE = auto()
    RELU = auto()
    NAN = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    HI = auto()
    CLAMP = auto()
    SHIFTAMT = auto()
    TRANS = auto()
    NOINC = auto()
    EXPECT_TX = auto()


class Status(IntEnum):
    """The CUresult values that the model returns."""

    SUCCESS = 0
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    INVALID_CONTEXT = 201
    NO_BINARY_FOR_GPU = 209
    INVALID_PTX = 218
    FILE_NOT_FOUND = 301
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    NOT_FOUND = 500
    ILLEGAL_ADDRESS = 700
    LAUNCH_OUT_OF_RESOURCES = 701
    LAUNCH_TIMEOUT = 702
    ILLEGAL_INSTRUCTION = 715
    MISALIGNED_ADDRESS = 716
    LAUNCH_FAILED = 719
    NOT_SUPPORTED = 801
    STREAM_CAPTURE_UNSUPPORTED = 900
    STREAM_CAPTURE_INVALIDATED = 901
    STREAM_CAPTURE_UNMATCHED = 903
    STREAM_CAPTURE_ISOLATION = 905
    STREAM_CAPTURE_IMPLICIT = 906
    CAPTURED_EVENT = 907
    INVALID_CLUSTER_SIZE = 912
    UNKNOWN = 999


def header() -> str:
    """The text of codes.h."""
    numbers = {"POISON": POISON, "SHARED_BASE": SHARED_BASE, "TENSOR_MAP_MAGIC": TENSOR_MAP_MAGIC}
    numbers["SPECIAL_COUNT"] = len(SPECIALS)
    lists = {"op": OPERATIONS, "type": list(TYPES), "rounding": ROUNDINGS, "combine": COMBINES, "shuffle": SHUFFLES}
    lists |= {"vote": VOTES, "class": CLASSES, "special": SPECIALS, "scaled": SCALED_TYPES}
    for prefix, names in lists.items():
        numbers |= {f"{prefix}_{name}".replace(".", "_"): number for number, name in enumerate(names)}
    for enum in (Space, Outcome, Flag, Status):
        numbers |= {f"{enum.__name__}_{name}": int(member) for name, member in enum.__members__.items()}
    lines = [f"#define {name.upper()} {number}" for name, number in numbers.items()]
    lines.append("#define TYPE_BITS {" + ", ".join(map(str, TYPE_BITS.values())) + "}")
    lines.append("#define OPERATIONS(X) " + " ".join(f"X({name})" for name in OPERATIONS))
    return "\n".join(lines) + "\n"
