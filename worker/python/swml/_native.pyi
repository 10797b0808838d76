from typing import TypeAlias, TypedDict, final

VERSION: str

# A call: an owner of its memory, its pattern, the addresses of its input and output, the count of
# values in a segment, their type such as "f32", the operator, and the format on the wire.
# Nothing checks the addresses. The memory must live as long as its owner, and be left to this
# worker's calls. The output must be writable.
Description: TypeAlias = tuple[object, str, int, int, int, str, str, str]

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
    def workers(self) -> int: ...
    def run(self, description: Description) -> None: ...
    def start(self, description: Description) -> Call: ...
    def statistics(self) -> tuple[int, int, int, int, list[tuple[str, bool, float]]]: ...
    def cancel(self) -> None: ...
    def close(self) -> None: ...
