from typing import TypeAlias, TypedDict, final

VERSION: str

# An owner, an address, a count of values and their type, such as "f32". Nothing checks the address.
# The memory must be writable, live as long as its owner, and be left to this worker's calls.
Memory: TypeAlias = tuple[object, int, int, str]

class _Settings(TypedDict):
    controller: str
    rank: int | None
    workers: int | None
    job: str | None
    embed: bool | None
    rendezvous: str | None
    interface: str | None
    timeout: float | None
    call_timeout: float | None

@final
class Call:
    def is_done(self) -> bool: ...
    def wait_for_end(self, timeout: float) -> bool: ...
    def check(self) -> None: ...

@final
class Worker:
    def __init__(self, settings: _Settings) -> None: ...
    def allreduce(self, memory: Memory, op: str, bf16: bool) -> None: ...
    def start(self, memory: Memory, op: str, bf16: bool) -> Call: ...
    def statistics(self) -> tuple[int, int, int, int, list[tuple[str, bool, float]]]: ...
    def cancel(self) -> None: ...
    def close(self) -> None: ...
