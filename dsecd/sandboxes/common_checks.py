"""Checks the arguments that creates have in common with commands and function calls."""

from dsec.lazyfs.names import canonical_name
from dsec.lazyfs.store.catalog import Image
from libdsec import checks
from libdsec.errors import InvalidArgument
from libdsec.image_variables import DEFAULT_PATH
from libdsec.protocol import fields


def variables_of(image: Image, hostname: str) -> dict[str, str]:
    """Return the variables that an image sets, on top of the defaults for PATH and HOSTNAME."""
    own = (entry.split("=", 1) for entry in image.config.get("Env") or () if "=" in entry)
    return {"PATH": DEFAULT_PATH, "HOSTNAME": hostname} | dict(own)


def layer_names(value: object) -> list[str]:
    """Check a list of layers, and return their canonical names."""
    names = [] if value is None else fields.layer_names("layers", value)
    return [canonical_name(name) for name in names]


def key(value: object) -> str | None:
    if value == "":
        raise InvalidArgument("key is empty")
    return None if value is None else checks.text("key", value, 1024)
