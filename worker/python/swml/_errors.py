"""The exceptions. Bad arguments raise ValueError or TypeError instead."""


class Error(RuntimeError):
    """A worker could not join its job, or could not finish a call."""


class UnreachableError(Error):
    """No controller answers, or packets do not get to the switch and back."""


class RefusedError(Error):
    """The controller did not admit this rank."""


class StalledError(Error):
    """Not every rank joined in time, or a call made no progress in time."""


class JobEndedError(Error):
    """Another rank has left, the job was reset, or a daemon has stopped."""


class MismatchError(Error):
    """The ranks differ in the call, or in its type, operator or length."""


class CancelledError(Error):
    """This worker was cancelled or closed before the call ended."""
