"""The errors and warnings that kgen raises."""


class KgenError(Exception):
    """Any error that a user can cause."""


class SpecError(KgenError):
    """A spec that cannot be read or does not make sense."""


class TensorError(KgenError):
    """A tensor that does not fit its op."""


class ModelError(KgenError):
    """A model that cannot be read, is inconsistent, or needs what kgen lacks."""


class TargetError(KgenError):
    """A compiler, processor or device that is missing, or that refused the work."""


class OutOfMemoryError(TensorError, MemoryError):
    """An output or a workspace that the host has no memory for."""


class KgenWarning(UserWarning):
    """kgen went on, by a way that the user should know of."""


def index_out_of_range(where: str, index: int, extent: int) -> TensorError:
    return TensorError(f"{where}: the index {index} is outside a table of {extent} entries")


def value_out_of_range(where: str, name: str, value: int, low: int, high: int) -> TensorError:
    return TensorError(f"{where}: {name} holds {value}; expected {low}" + f" to {high}" * (low != high))


def out_of_memory(subject: str, error: MemoryError) -> OutOfMemoryError:
    return OutOfMemoryError(f"{subject} needs more memory than this machine has. {error}".strip())
