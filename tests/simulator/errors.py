"""How the simulated driver refuses a call."""


class DriverError(Exception):
    """`status` is the name of a `CUresult`, without CUDA_ERROR_. The message says what a real driver would not."""

    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def require(condition, status, message):
    if not condition:
        raise DriverError(status, message)
