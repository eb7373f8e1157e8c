"""Which of a sandbox's changes a snapshot leaves out. `docs/rollouts.md` lists them."""

import re
from collections.abc import Callable, Sequence

RESIDUE = {
    "temporary": ("/tmp/*", "/var/tmp/*"),
    "history": (
        *(".*_history", ".history", ".lesshst", ".viminfo", ".wget-hsts", "fish/fish_history"),
        ".ipython/*/history.sqlite*",
    ),
    "credentials": (
        *(".netrc", ".git-credentials", ".config/git/credentials", ".config/gh/hosts.yml"),
        *(".ssh/id_*", ".pgpass", ".pypirc", "/root/.npmrc", "/home/*/.npmrc"),
        *(".cargo/credentials*", ".gem/credentials", ".huggingface/token"),
        *(".cache/huggingface/token", ".cache/huggingface/stored_tokens"),
        *(".aws/credentials", ".aws/sso", ".config/gcloud", ".azure", ".docker/config.json"),
        *(".kube/config", "/etc/apt/auth.conf", "/etc/apt/auth.conf.d/*"),
    ),
}
PRIVATE = ("history", "credentials")
EXCLUDED = "exclude"


def with_real_paths(patterns: Sequence[str], resolve: Callable[[str], str]) -> list[str]:
    """Adds what each means where its leading folders are links, as /bin often is."""
    found = (re.fullmatch(r"(/[^*?]*)(/[^/].*)", each.rstrip("/")) for each in patterns)
    return [*patterns, *(resolve(each[1]) + each[2] for each in found if each)]


def _translate(pattern: str) -> str:
    """A wildcard before a fixed part takes its first match, so no name makes the search slow."""
    regex = "" if pattern.startswith("/") else ".*"
    for part in pattern.split("/"):
        if part == "**":
            regex += "(?:/[^/]+)*"
        elif part not in ("", "."):
            pieces = (re.escape(each).replace(r"\?", "[^/]") for each in part.split("*"))
            first, *rest = pieces
            regex += f"/{first}" + "".join(f"(?>[^/]*?{each})" for each in rest[:-1])
            regex += f"[^/]*{rest[-1]}" if rest else ""
    return regex or "/.*"


def compile_patterns(patterns: Sequence[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(_translate, patterns)) or "(?!)", re.DOTALL)


class Rules:
    """A verdict is the reason for dropping a path. It is empty if `keep` has matched."""

    def __init__(self, exclude: Sequence[str], keep: Sequence[str]) -> None:
        self._exclude = compile_patterns(exclude)
        self._rest = {"": compile_patterns(keep)} | {
            why: compile_patterns(each) for why, each in RESIDUE.items()
        }

    def verdict(self, path: str, of_parent: str | None) -> str | None:
        if of_parent == EXCLUDED or self._exclude.fullmatch(path):
            return EXCLUDED
        if of_parent == "":
            return ""
        return next((why for why, each in self._rest.items() if each.fullmatch(path)), of_parent)
