"""The errors that the client raises. A wrong argument raises Python's own `TypeError` or `ValueError`."""


class WarmtuneError(Exception):
    """The base class of all the client's own errors."""


class RefusedError(WarmtuneError):
    """The request is at fault, and sending it again will not help. `status` is the HTTP status code."""

    _fields: tuple[str, ...] = ()
    """The fields of the request that the service found fault with."""

    def __init__(self, message: str, status: int = 422) -> None:
        super().__init__(message)
        self.status = status


class UnavailableError(WarmtuneError):
    """The service stayed down or full for as long as the client would wait, and the cache has no answer."""


class JobError(WarmtuneError):
    """A job failed."""


class NotTunedError(WarmtuneError):
    """There is no winner for exactly this workload that can run on this host."""
