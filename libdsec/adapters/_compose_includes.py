"""Brings into a compose document what its `include` and `extends` refer to."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from libdsec.adapters._compose_files import (
    as_map,
    filled,
    listed,
    merged,
    read_document,
    read_variables,
)
from libdsec.errors import InvalidArgument, Unsupported

MAX_REFERENCES = 256
_MAX_DEPTH = 16
_SECTIONS = ("services", "networks", "volumes")


def is_volume_name(source: str) -> bool:
    """Say whether a volume's source is a name, or is empty. Otherwise it is a path."""
    return bool(re.fullmatch(r"(\w[\w.-]*)?", source))


def long_form(given: Any) -> dict[str, Any]:
    """Return a volume as a map, whether it is written as one or as `SOURCE:TARGET:OPTIONS`."""
    if not isinstance(given, str):
        return dict(given)
    source, target, *options = given.split(":") if ":" in given else ["", given]
    short = {"source": source, "target": target, "options": options}
    if is_volume_name(source):
        return short
    return short | {"type": "bind", "bind": {"create_host_path": "true"}}


def type_of(volume: Mapping[str, Any]) -> str:
    """Return a volume's type. If it gives none, its source decides."""
    implied = "volume" if is_volume_name(volume.get("source") or "") else "bind"
    return str(volume.get("type") or implied)


def _volume_from(directory: Path, volume: Any) -> Any:
    if isinstance(volume, str) and volume.startswith(".") and ":" in volume:
        volume = long_form(volume)
    if isinstance(volume, dict) and type_of(volume) == "bind":
        return volume | {"source": str(directory / volume["source"])}
    return volume


def _with_whole_paths(service: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return a service of another file, with its relative paths made to start from `directory`."""
    service = dict(service)
    if (build := service.get("build")) is not None:
        build = {"context": build} if isinstance(build, str) else build
        service["build"] = build | {"context": str(directory / (build.get("context") or "."))}
    files = [x if isinstance(x, dict) else {"path": x} for x in listed(service.get("env_file"))]
    service["env_file"] = [each | {"path": str(directory / each["path"])} for each in files]
    service["volumes"] = [_volume_from(directory, each) for each in service.get("volumes") or ()]
    return service


class Resolver:
    """Resolves one document. `directories` then has those of all the files that it has read."""

    def __init__(self, directory: Path) -> None:
        self.directories = [directory]
        self._references = 0

    def _count_reference(self, depth: int) -> None:
        self._references += 1
        if depth >= _MAX_DEPTH or self._references > MAX_REFERENCES:
            raise InvalidArgument(
                f"`include` and `extends` go round in a circle, are over {_MAX_DEPTH} deep, "
                f"or come over {MAX_REFERENCES} times"
            )

    def _read(self, path: Path, variables: Mapping[str, str]) -> dict[str, Any]:
        self.directories.append(path.parent)
        return read_document(path, variables)

    def _extended(
        self,
        name: str,
        services: Mapping[str, Any],
        directory: Path,
        variables: Mapping[str, str],
        depth: int,
    ) -> Any:
        """Return a service, laid over the one that it extends."""
        if name not in services:
            raise InvalidArgument(f"there is no service {name!r} to extend")
        service = services[name]
        if not isinstance(service, dict) or not service.get("extends"):
            return service
        if service.get("profiles") and depth == 0:  # It is left out.
            return service
        self._count_reference(depth)
        service = dict(service)
        reference = service.pop("extends")
        reference = {"service": reference} if isinstance(reference, str) else reference
        if reference.get("file"):
            path = Path(os.path.abspath(directory / reference["file"]))
            others = self._read(path, variables)["services"]
            base = self._extended(reference["service"], others, path.parent, variables, depth + 1)
            base = _with_whole_paths(base, path.parent)
        else:
            base = self._extended(reference["service"], services, directory, variables, depth + 1)
        # Each step can double a list, so the limit on a file's values applies after each.
        return filled(merged(base, service), None)

    def _included(
        self, given: Any, directory: Path, variables: Mapping[str, str], depth: int
    ) -> dict[str, Any]:
        """Return the document that one entry of `include` stands for."""
        self._count_reference(depth)
        given = {"path": given} if isinstance(given, str) else given
        paths = [Path(os.path.abspath(directory / each)) for each in listed(given["path"])]
        home = paths[0].parent
        if given.get("project_directory"):
            home = Path(os.path.abspath(directory / given["project_directory"]))
        env_files = [directory / each for each in listed(given.get("env_file"))]
        own: dict[str, str] = {}
        for path in env_files or filter(Path.is_file, [home / ".env"]):
            own |= read_variables(path, variables)
        variables = {**own, **variables}
        document: dict[str, Any] = {}
        for path in paths:
            document = merged(document, self._read(path, variables))
        document = self._resolve(document, home, variables, depth + 1)
        for key in document.keys() - {*_SECTIONS, "version", "name"}:
            if not key.startswith("x-"):
                raise Unsupported(f"DSec cannot honour `{key}` in {paths[0]}")
        services = document["services"].items()
        whole = {name: _with_whole_paths(each, home) for name, each in services}
        for service in whole.values():  # A bare name takes its value from this file's variables.
            for owner, key in ((service, "environment"), (service.get("build") or {}, "args")):
                given = as_map(owner.get(key))
                owner[key] = {k: variables.get(k) if v is None else v for k, v in given.items()}
        return document | {"services": whole}

    def resolve(self, document: Mapping[str, Any], variables: Mapping[str, str]) -> dict[str, Any]:
        """Return a document that has no `include` and no `extends`."""
        try:
            return self._resolve(document, self.directories[0], variables, 0)
        except (ValueError, TypeError, AttributeError, LookupError) as error:
            raise InvalidArgument(f"an `include` or an `extends` is malformed: {error!r}") from None

    def _resolve(
        self,
        document: Mapping[str, Any],
        directory: Path,
        variables: Mapping[str, str],
        depth: int,
    ) -> dict[str, Any]:
        whole = {key: value for key, value in document.items() if key != "include"}
        services = whole.get("services") or {}
        if not isinstance(services, dict):
            raise InvalidArgument("a compose file needs a map of `services`")
        whole["services"] = {
            name: self._extended(name, services, directory, variables, depth) for name in services
        }
        for given in listed(document.get("include")):
            other = self._included(given, directory, variables, depth)
            for name, service in other["services"].items():
                if whole["services"].get(name, service) != service:
                    raise InvalidArgument(f"an included file has a service {name!r} too")
            whole["services"] |= other["services"]
            for section in ("networks", "volumes"):
                whole[section] = merged(other.get(section), whole.get(section))
        return whole
