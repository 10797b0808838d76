"""What `swml run --wire` has asked for."""

import os

from swml import Error, MismatchError
from swml.torch._meeting import Meeting
from swml.torch._wire import Wire


def wire() -> Wire:
    return Wire.named(os.environ.get("SWML_RUN_WIRE") or None)


def agree(meeting: Meeting) -> None:
    """Raises on all ranks if they differ."""
    options = meeting.gather("no --wire" if wire() is Wire.EXACT else f"--wire {wire()}")
    for rank, its in enumerate(options):
        if its != options[0]:
            raise MismatchError(
                f"rank 0 has {options[0]}, and rank {rank} has {its}: give `swml run` the same on "
                "every node"
            )


def refuse(cause: str) -> None:
    """Raises if there is a lossy wire, since the run must not go on as if it had that."""
    if wire() is not Wire.EXACT:
        raise Error(f"`swml run --wire {wire()}` cannot work: {cause}")
