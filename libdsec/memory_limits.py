"""The default memory limits, and the error for one that is too large."""

from libdsec import checks
from libdsec.errors import InvalidArgument

SANDBOX_DEFAULT_MB = 4096
FUNCTION_CALL_DEFAULT_MB = 1024
LEAST_MB = 8
_MIB = 1 << 20


def checked(limit_mb: object, name: str = "memory_limit_mb") -> int:
    """Let any plausible number pass, so that `too_large` can name the cause of a large one."""
    return checks.integer(name, limit_mb, LEAST_MB, 1 << 50)


def too_large(limit_mb: int, most_mb: int, node: str = "the node") -> InvalidArgument:
    """Make the error for a `memory_limit_mb` above `most_mb`, which is the memory of `node`."""
    message = f"memory_limit_mb is {limit_mb}, and {node} has only {most_mb} MiB for sandboxes"
    if limit_mb // _MIB >= LEAST_MB:
        message += (
            f". The unit is MiB, and this looks like a number of bytes: did you mean "
            f"{limit_mb // _MIB}?"
        )
    return InvalidArgument(message)
