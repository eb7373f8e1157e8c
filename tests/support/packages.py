"""Publishes toy packages for pip, npm and apt, and a git repository, on a private network."""

import base64
import gzip
import hashlib
import io
import json
import subprocess
import zipfile

from support import images

RELEASES = {
    "plain": {"1.0.0": "2020-01-01"},
    "answer": {"1.0.0": "2020-01-01", "2.0.0": "2024-01-01"},
}
PYPI, UNDATED, NPM, APT = (f"{name}.web.test" for name in ("pypi", "undated", "npm", "apt"))


def services(private_network):
    """Return the `services` setting that points a node at what `publish` has published."""
    trusted = {"ca_file": private_network.certificate}
    return {
        "pypi": {"upstream": f"https://{PYPI}/simple", **trusted},
        "undated": {"kind": "pypi", "upstream": f"http://{UNDATED}/simple"},
        "npm": {"upstream": f"https://{NPM}", **trusted},
        "apt": {"upstream": [f"http://{APT}/mirror/toys"]},
        "notes": {"upstream": "http://notes.web.test/public", "env": {"NOTES": "{url}"}},
    }


def wheel_name(name, version):
    return f"{name}-{version}-py3-none-any.whl"


def _wheel(name, version):
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(output := io.BytesIO(), "w") as wheel:
        wheel.writestr(f"{name}.py", f"print({version!r})")
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    return output.getvalue()


def publish_python(private_network, name, dates):
    files = []
    for version, date in dates.items():
        file, wheel = wheel_name(name, version), _wheel(name, version)
        private_network.put(f"files.web.test/{file}", wheel)
        hashes = {"sha256": hashlib.sha256(wheel).hexdigest()}
        url, at = f"https://files.web.test/{file}", f"{date}T00:00:00Z"
        files.append({"filename": file, "url": url, "hashes": hashes, "upload-time": at})
    private_network.put(f"{PYPI}/simple/{name}/index", json.dumps({"files": files}).encode())
    anchors = (f'<a href="{each["url"].replace("https", "http")}">x</a>' for each in files)
    private_network.put(f"{UNDATED}/simple/{name}/index", "".join(anchors).encode())


def publish_javascript(private_network, name, dates):
    versions = {}
    for version in dates:
        about = {"name": name, "version": version}
        code = images.file("package/index.js", f"console.log({version!r})".encode())
        manifest = images.file("package/package.json", json.dumps(about).encode())
        location, tarball = (
            f"{NPM}/tarballs/{name}-{version}.tgz",
            gzip.compress(images.tar(manifest, code)),
        )
        private_network.put(location, tarball)
        digest = "sha512-" + base64.b64encode(hashlib.sha512(tarball).digest()).decode()
        versions[version] = about | {
            "dist": {"tarball": f"https://{location}", "integrity": digest}
        }
    times = {version: f"{date}T00:00:00.000Z" for version, date in dates.items()}
    document = {"versions": versions, "time": times, "dist-tags": {"latest": max(dates)}}
    private_network.put(f"{NPM}/{name}", json.dumps(document | {"readme": "about 2.0.0"}).encode())


def publish_debian(private_network, archive, name="toy", *, index="dists/one/main/binary-all"):
    """Publish an apt archive with one package, which installs the file /NAME.

    The archive is flat if `index`, which is the directory of its index, is not under `dists`.
    """
    about = f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: toy\n"
    members = {
        b"debian-binary": b"2.0\n",
        b"control.tar": images.tar(images.file("./control", about.encode())),
        b"data.tar": images.tar(images.file(f"./{name}", b"installed")),
    }
    deb = b"!<arch>\n" + b"".join(
        b"%-16s%-12d%-6d%-6d%-8d%-10d`\n%s" % (member, 0, 0, 0, 644, len(data), data)
        for member, data in members.items()
    )
    file = f"pool/{name}.deb" if index.startswith("dists/") else f"./all/{name}.deb"
    private_network.put(f"{archive}/{file}", deb)
    about += f"Filename: {file}\nSize: {len(deb)}\nSHA256: {hashlib.sha256(deb).hexdigest()}\n"
    private_network.put(f"{archive}/{index}/Packages", about.encode())


def _publish_repository(private_network, directory):
    script = """git init -q . && echo cloned >file && git add file
        git -c user.name=test -c user.email= commit -qm one
        git clone -q --bare . "$0" && git -C "$0" update-server-info"""
    subprocess.run(
        ["sh", "-ec", script, private_network.pages / "git.web.test/repo"],
        cwd=directory,
        check=True,
    )


def publish(private_network, directory):
    """Put all the packages on the network's web server. The repository is made in `directory`."""
    for name, dates in RELEASES.items():
        publish_python(private_network, name, dates)
        publish_javascript(private_network, name, dates)
    publish_python(
        private_network, "pip", RELEASES["plain"]
    )  # the gateway looks at these for dates
    publish_javascript(private_network, "semver", RELEASES["plain"])
    publish_debian(private_network, f"{APT}/mirror/toys")
    _publish_repository(private_network, directory)
    private_network.put("notes.web.test/public/note", b"a note")
    private_network.put("notes.web.test/secret", b"a secret")
