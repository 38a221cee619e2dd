"""What the operator chooses. No request can change any of it."""

from dataclasses import dataclass

MAX_BODY_BYTES = 8 * 2**20
BODY_SECONDS = 30
SMALL_BODY_BYTES = 2**16
MAX_LARGE_BODIES = 64
SILENT_SECONDS = 10
UNREAD_SECONDS = 120
MAX_CONNECTIONS = 1000
LOOPBACK_NAMES = "localhost", "127.0.0.1", "::1"


@dataclass(frozen=True, kw_only=True)
class DaemonSettings:
    host: str = "127.0.0.1"
    port: int = 8765
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    """Whose pages a browser may let call the daemon, as the Origin header writes them."""
    queue: int = 128
    """Requests that may be running or waiting at once."""
    max_rows: int = 512
    """Tokens of a target and its candidates, whose gradient is one pass that holds up everyone."""
    deadline: float = 120
    """For a request that names none. Each segment that it releases renews this."""
    max_deadline: float = 3600
    drain: float = 20
    recheck: float = 600
    """Seconds between rehashes of the weights in memory."""
    retain: float | None = None
    """Days after its start at which a run is erased."""
