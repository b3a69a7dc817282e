"""Keeps other libraries off the cores that are being timed."""

from contextlib import AbstractContextManager
from functools import cache

import threadpoolctl


def quiet_blas() -> AbstractContextManager:
    """For the reference's matmuls: BLAS threads spin long after their work, on cores that are about to be timed."""
    return _thread_pools().limit(limits=1, user_api="blas")


@cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController()
