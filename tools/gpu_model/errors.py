"""How a call to the model fails."""


class CallError(Exception):
    """Ends a driver or cuBLASLt call with a status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class UnsupportedPtx(Exception):
    """PTX that the model cannot run. Guessing would give a test that proves nothing."""


def require(condition: object, status: int, message: str) -> None:
    if not condition:
        raise CallError(status, message)
