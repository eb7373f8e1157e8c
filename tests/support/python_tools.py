"""Makes an image that has pytest, from the copy that runs these tests."""

import importlib
from pathlib import Path

from libdsec import DSecContainerRunArgs

_MODULES = ("pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments")
_PACKAGES = "/usr/lib/python3/dist-packages"


def image_with_pytest(client):
    """Return the name of the starter image with pytest added, and store it if need be."""
    if not client.list_images("with-pytest"):
        with client.run_container(DSecContainerRunArgs("debian")) as sandbox:
            for name in _MODULES:
                source = Path(importlib.import_module(name).__file__.removesuffix("/__init__.py"))
                for each in (source, *source.parent.glob(f"{name}-*.dist-info")):
                    sandbox.upload(each, f"{_PACKAGES}/{each.name}")
            sandbox.run_shell("python3 -m pytest --version --version", check=True)
            sandbox.pack_diff("with-pytest")
    return "with-pytest"
