"""Makes tar archives and OCI images for the tests to import."""

import gzip
import hashlib
import io
import json
import platform
import subprocess
import tarfile

import zstandard

COMPRESS = {
    "": bytes,
    "+gzip": lambda data: gzip.compress(data, 1, mtime=0),
    "+zstd": zstandard.compress,
}


def entry(name, kind=tarfile.REGTYPE, data=b"", *, xattrs=None, **fields):
    """Return one member for `tar`. `fields` are set on its `TarInfo`."""
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mtime = kind, len(data), 1_600_000_000
    info.mode = 0o755 if kind == tarfile.DIRTYPE else 0o644
    info.pax_headers = {f"SCHILY.xattr.{key}": value for key, value in (xattrs or {}).items()}
    for key, value in fields.items():
        setattr(info, key, value)
    return info, data


def file(name, data=b"", **fields):
    return entry(name, data=data, **fields)


def directory(name, **fields):
    return entry(name, tarfile.DIRTYPE, **fields)


def symlink(name, target, **fields):
    return entry(name, tarfile.SYMTYPE, linkname=target, **fields)


def hard_link(name, target, **fields):
    return entry(name, tarfile.LNKTYPE, linkname=target, **fields)


def tar(*entries):
    """Return the bytes of a tar archive of these entries."""
    output = io.BytesIO()
    with tarfile.open(fileobj=output, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return output.getvalue()


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def oci_layout(path, layers, config=None, compression="", diff_ids=None, architecture=None):
    """Write an image as an OCI layout, with the tag `v1`, and return its name as a source."""
    (path / "blobs/sha256").mkdir(parents=True)

    def blob(kind, data):
        (path / "blobs" / digest(data).replace(":", "/")).write_bytes(data)
        kind = f"application/vnd.oci.image.{kind}"
        return {"mediaType": kind, "digest": digest(data), "size": len(data)}

    document = {
        "architecture": architecture or {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": config or {},
        "history": [{"created": "2020-01-01T00:00:00Z"}] * len(layers),
        "rootfs": {"type": "layers", "diff_ids": diff_ids or [*map(digest, layers)]},
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": "application/vnd.oci.image.manifest.v1+json",
        "config": blob("config.v1+json", json.dumps(document).encode()),
        "layers": [blob(f"layer.v1.tar{compression}", COMPRESS[compression](x)) for x in layers],
    }
    named = blob("manifest.v1+json", json.dumps(manifest).encode())
    named["annotations"] = {"org.opencontainers.image.ref.name": "v1"}
    (path / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [named]}))
    (path / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return f"oci:{path}:v1"


def static_program(scratch, source):
    """Compile C source in the directory `scratch`, and return the bytes of the static program."""
    subprocess.run(
        ["cc", "-static", "-O1", "-x", "c", "-o", scratch / "program", "-"],
        input=source.encode(),
        check=True,
    )
    return (scratch / "program").read_bytes()


def skopeo_copy(source, target):
    command = ["skopeo", "copy", "--quiet", "--dest-tls-verify=false", source, target]
    subprocess.run(command, check=True)
