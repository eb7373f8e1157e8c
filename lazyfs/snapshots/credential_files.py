"""Where programs keep their logins, so that a snapshot can leave them out.

Patterns that do not start with a slash are relative to a home directory. The same names anywhere
else belong to a project, which may well track them.
"""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence

from dsec.lazyfs.layer_view import LayerView, ancestors_of
from dsec.lazyfs.snapshots.inodes import Directory, descend
from libdsec import credentials

LOGINS = (
    # Version control, remote hosts and databases.
    *(".netrc", ".git-credentials", ".config/git/credentials", ".config/gh/hosts.yml"),
    *(".config/hub", ".ssh/id_*", ".gnupg/private-keys-v1.d", ".pgpass", ".mylogin.cnf"),
    *(".local/share/keyrings", ".local/share/python_keyring", ".vault-token"),
    # Package tools.
    *(".cargo/credentials*", ".gem/credentials", ".local/share/gem/credentials"),
    *(".config/pypoetry/auth.toml", ".local/share/uv/credentials", ".composer/auth.json"),
    *(".config/composer/auth.json", ".rattler/credentials.json", ".mamba/auth"),
    *(".config/binstar/*.token", ".config/dart/pub-*.json", ".m2/settings-security.xml"),
    *(".sbt/.credentials", ".ivy2/.credentials", "/etc/apt/auth.conf", "/etc/apt/auth.conf.d/*"),
    # Model hubs and clouds.
    *(".huggingface/token", ".cache/huggingface/token", ".cache/huggingface/stored_tokens"),
    *(".modelscope/credentials", ".kaggle/kaggle.json", ".config/kaggle/kaggle.json"),
    *(".aws/credentials", ".aws/sso", ".aws/cli/cache", ".config/gcloud", ".azure"),
    *(".kube/config", ".terraform.d/credentials.tfrc.json"),
    # Coding agents.
    *(".claude/.credentials.json", ".codex/auth.json", ".codex/.credentials.json"),
    *(".gemini/oauth_creds.json", ".gemini/mcp-oauth-tokens*.json", ".qwen/oauth_creds.json"),
    *(".local/share/opencode/auth.json", ".local/share/opencode/mcp-auth.json"),
    *(".config/github-copilot/apps.json", ".config/github-copilot/hosts.json"),
    *(".config/cursor/auth.json", ".config/goose/secrets.yaml", ".local/share/amp/secrets.json"),
    *(".cline/data/secrets.json", ".factory/auth.*", ".kimi/credentials", ".pi/agent/auth.json"),
    ".aider/oauth-keys.env",
)
"""Files and directories that are there only to hold credentials."""

CONFIGURATION = (
    # Version control, downloads and databases.
    *(".gitconfig", ".config/git/config", ".hgrc", ".config/glab-cli/config.yml", ".wgetrc"),
    *(".curlrc", ".my.cnf", ".env", "/etc/gitconfig", "/etc/environment"),
    # Package tools.
    *(".pip/pip.conf", ".config/pip/pip.conf", ".pypirc", ".config/uv/uv.toml", ".condarc"),
    *(".conda/.condarc", ".config/conda/.condarc", ".mambarc", ".config/pdm/config.toml"),
    *(".config/pypoetry/config.toml", ".npmrc", ".config/pnpm/rc", ".yarnrc", ".yarnrc.yml"),
    *(".bunfig.toml", ".cargo/config", ".cargo/config.toml", ".config/go/env", ".gemrc"),
    *(".bundle/config", ".m2/settings.xml", ".gradle/gradle.properties", ".hex/hex.config"),
    *(".nuget/NuGet/NuGet.Config", "/etc/pip.conf", "/etc/xdg/pip/pip.conf", "/etc/uv/uv.toml"),
    *("/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc", "/etc/conda/.condarc"),
    *("/opt/conda/.condarc", "/etc/apt/apt.conf", "/etc/apt/apt.conf.d/*", "/etc/apt/sources.list"),
    *("/etc/apt/sources.list.d/*", "/etc/yum.repos.d/*", "/etc/apk/repositories"),
    # Registries and clouds.
    *(".docker/config.json", ".config/containers/auth.json", ".config/helm/registry/config.json"),
    *(".config/helm/repositories.yaml", ".aws/config", ".s3cfg", ".boto", ".modal.toml"),
    *(".config/rclone/rclone.conf", ".terraformrc"),
    # Coding agents.
    *(".claude.json", ".claude.json.backup*", ".claude/.claude.json", ".claude/backups/*"),
    ".claude/settings*.json",
    *(".codex/config.toml", ".codex/.env", ".gemini/.env", ".gemini/settings.json", ".qwen/.env"),
    *(".qwen/settings.json", ".config/opencode/opencode.json*", ".copilot/*config.json"),
    *(".cursor/mcp.json", ".config/goose/config.yaml", ".aider.conf.yml", ".continue/config.*"),
    *(".continue/.env", ".openhands/*settings.json", ".openhands/secrets.json", ".kimi/config.*"),
    ".config/mini-swe-agent/.env",
)
"""Settings, which are credentials only if they hold a password or a token."""

_MOVED_BY = {
    "XDG_CONFIG_HOME": ".config",
    "XDG_DATA_HOME": ".local/share",
    "XDG_CACHE_HOME": ".cache",
    "CARGO_HOME": ".cargo",
    "CLAUDE_CONFIG_DIR": ".claude",
    "CODEX_HOME": ".codex",
    "DOCKER_CONFIG": ".docker",
    "GH_CONFIG_DIR": ".config/gh",
    "GRADLE_USER_HOME": ".gradle",
    "HF_HOME": ".cache/huggingface",
    "NPM_CONFIG_USERCONFIG": ".npmrc",
    "PIP_CONFIG_FILE": ".pip/pip.conf",
}
HOME_VARIABLES = ("HOME", *_MOVED_BY)
"""The variables that say where a home is, or a part of one."""

_MAX_READ_BYTES = 4 << 20
_MAX_INDEX_BYTES = 64 << 20
_PATH = re.compile("(?=/)(/[^/\0*?]{0,60}){1,32}")
_MAX_HOMES = 256
# Homes that system accounts are given for want of one. A project may well lie in some of them.
_NO_HOMES = ("", "/bin", "/sbin", "/dev", "/usr/bin", "/usr/sbin", "/srv", "/var/www")
# NAME = VALUE in INI, TOML, YAML, JSON or a shell's syntax, and the two ways of XML.
_SETTINGS = (
    re.compile(r"""(?<![\w.-])([\w.-]{1,128})["']?[ \t]{0,64}(?:=|:(?!/))[ \t]{0,64}["']?"""
               r"""(?=([^\s"',]{1,256}))"""),
    re.compile(r"<(\w{1,64})>\s{0,64}([^\s<]{1,256})"),
    re.compile(r'key="(\w{1,64})"\s{1,64}value="([^"]{1,256})"'),
    re.compile(r'(?m)^[ \t]{0,64}"?(?://\S{1,256}:)?(_\w{1,64})"? "([^"]{1,256})"'),  # Yarn 1
)  # fmt: skip
_REFERENCE = re.compile(r"[$<{%\[].*")
_NO_PASSWORD = re.compile(r"(?i)key|.*(gpg_?key|signing_?key|env_?key|env_var|creds_?store)")
# Logins with no telling name: Bundler's USER:PASSWORD for a host, curl's, and conda's in a path.
_OTHER_LOGINS = re.compile(
    r"""(?m)^BUNDLE_\w{1,200}__(?:COM|ORG|NET|IO|DEV): |^(?:-u|-{0,2}user)[ =]{1,3}\S{1,200}:\S"""
    r"|/t/[\w-]{20}"
)


def _read(root: Directory, path: str, most: int = _MAX_READ_BYTES) -> bytes | None:
    """Give the start of a plain file, or None if there is none. No link is followed."""
    parent, _, name = path.rpartition("/")
    with contextlib.ExitStack() as stack:
        try:
            directory = descend(root, parent, stack)
            if not stat.S_ISREG(os.stat(name, dir_fd=directory.fd, follow_symlinks=False).st_mode):
                return None
            fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory.fd)
        except (FileNotFoundError, NotADirectoryError, BlockingIOError):
            return None
        with open(fd, "rb") as file:
            return file.read(most)


def holds_credential(content: bytes) -> bool:
    """Tell whether a configuration file has a password or a token, and not just a place for one."""
    text = os.fsdecode(content)
    if any(credentials.passwords_in_urls(text)) or _OTHER_LOGINS.search(text):
        return True
    return any(
        not _REFERENCE.fullmatch(value)
        and not _NO_PASSWORD.fullmatch(name)
        and credentials.is_credential(name, value)
        for syntax in _SETTINGS
        for name, value in syntax.findall(text)
    )


class Homes:
    """A sandbox's home directories, and what is in their files.

    `root` is the sandbox's root, `variables` are those of its HOME_VARIABLES that are set, and
    `resolve` follows its links.
    """

    def __init__(
        self,
        root: Directory,
        image: LayerView,
        variables: Mapping[str, str],
        resolve: Callable[[str], str],
    ) -> None:
        self._root = root
        self._image = image
        self._resolve = resolve
        self._variables = {name: path for name, path in variables.items() if _PATH.fullmatch(path)}
        self._last_index = ("", b"")
        passwd = os.fsdecode(_read(root, resolve("/etc/passwd")) or b"")
        accounts = (line.split(":") for line in passwd.splitlines())
        listed = [each[5] for each in accounts if len(each) == 7 and each[5] not in _NO_HOMES]
        homes = {"/root", self._variables.get("HOME", "/root"), *listed[:_MAX_HOMES]}
        self._homes = sorted({resolve(each) for each in homes if _PATH.fullmatch(each)})
        self.pattern = "|".join([*map(re.escape, self._homes), "/home/[^/]+"])
        """A regular expression for the real path of any home."""

    def elsewhere(self, patterns: Sequence[str]) -> Iterator[str]:
        """Give the whole paths to which a link or a variable has moved a home's patterns."""
        tops = sorted({each.partition("/")[0] for each in patterns if "/" in each})
        moved = [
            (top, real)
            for home in self._homes
            for top in tops
            if (real := self._resolve(f"{home}/{top}")) != f"{home}/{top}"
        ]
        for name, directory in _MOVED_BY.items():
            if name in self._variables:
                moved.append((directory, self._resolve(self._variables[name])))
        for directory, real in moved:
            for each in patterns:
                if each == directory or each.startswith(f"{directory}/"):
                    yield real + each.removeprefix(directory)

    def holds_credential(self, path: str) -> bool:
        return holds_credential(_read(self._root, path) or b"")

    def image_holds_credential(self, path: str) -> bool:
        """As `holds_credential`, of the image's own version of the file."""
        found = self._image.find(path)
        if not found or not stat.S_ISREG(found.info.st_mode):
            return False
        with open(found.layers[0] + path, "rb") as file:
            return holds_credential(file.read(_MAX_READ_BYTES))

    def is_tracked(self, path: str) -> bool:
        """Tell whether a file is in a home that is a git repository, just as git has it.

        Git's index has the hash of each tracked file, in whatever version of its format.
        """
        home = next(
            (way for way in ancestors_of(path)[::-1] if re.fullmatch(self.pattern, way)), None
        )
        if home is None:
            return False
        if self._last_index[0] != home:
            index = _read(self._root, f"{home}/.git/index", _MAX_INDEX_BYTES)
            self._last_index = (home, index or b"")
        index = self._last_index[1]
        if not index or (content := _read(self._root, path)) is None:
            return False
        blob = b"blob %d\0%s" % (len(content), content)
        return any(hashlib.new(name, blob).digest() in index for name in ("sha1", "sha256"))
