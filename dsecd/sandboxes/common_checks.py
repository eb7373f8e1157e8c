"""Checks the arguments that creates have in common with commands and function calls."""

from dsec.lazyfs.names import canonical_name
from dsec.lazyfs.stacks import MAX_LAYERS
from dsec.lazyfs.store.catalog import Image
from libdsec import checks
from libdsec.errors import InvalidArgument

MAX_WORD_BYTES = (128 << 10) - 1
"""The kernel's limit on one argument or variable."""
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def environment(name: str, value: object) -> dict[str, str]:
    """Check a map of environment variables, which is the argument `name`."""
    variables = checks.text_map(name, value, 4096, MAX_WORD_BYTES)
    for key, item in variables.items():
        if not key or "=" in key:
            raise InvalidArgument(f"{name} has the key {key!r}, which cannot name a variable")
        checks.text(f"{name}[{key!r}] with its name", f"{key}={item}", MAX_WORD_BYTES)
    return variables


def variables_of(image: Image, hostname: str) -> dict[str, str]:
    """Return the variables that an image sets, on top of the defaults for PATH and HOSTNAME."""
    own = (entry.split("=", 1) for entry in image.config.get("Env") or () if "=" in entry)
    return {"PATH": _DEFAULT_PATH, "HOSTNAME": hostname} | dict(own)


def layer_names(value: object) -> list[str]:
    """Check a list of layers, and return their canonical names."""
    names = [] if value is None else checks.items("layers", value, MAX_LAYERS - 1)
    return [canonical_name(checks.text("a layer's name", name)) for name in names]


def labels(value: object) -> dict[str, str]:
    return checks.text_map("labels", value, 64, 1024)


def key(value: object) -> str | None:
    if value == "":
        raise InvalidArgument("key is empty")
    return None if value is None else checks.text("key", value, 1024)
