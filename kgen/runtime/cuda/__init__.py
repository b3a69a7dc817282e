"""Runs plans on a GPU, through the driver."""

from kgen.errors import TargetError


def local_arch() -> str | None:
    """The architecture of the GPU that a call would use; None if there is none."""
    try:
        from kgen.runtime.cuda.device import open_device

        return open_device(None).machine.arch
    except TargetError:
        return None
