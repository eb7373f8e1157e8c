"""Decides which of a sandbox's changes a snapshot leaves out. `docs/rollouts.md` lists them."""

import re
from collections.abc import Callable, Sequence

from dsec.lazyfs.snapshots.credential_files import CONFIGURATION, LOGINS, Homes

_TEMPORARY = ("/tmp/*", "/var/tmp/*")
_HISTORY = (
    *(".*_history", ".history", ".lesshst", ".viminfo", ".wget-hsts"),
    *(".local/share/fish/fish_history", ".ipython/*/history.sqlite*"),
)
_PRIVATE = ("history", "credentials")
EXCLUDED = "exclude"


def with_real_paths(patterns: Sequence[str], resolve: Callable[[str], str]) -> list[str]:
    """Return the patterns, and each again with its leading directories' links resolved.

    For example, /bin is often a link to /usr/bin.
    """
    found = (re.fullmatch(r"(/[^*?]*)(/[^/].*)", each.rstrip("/")) for each in patterns)
    return [*patterns, *(resolve(each[1]) + each[2] for each in found if each)]


def _translate(pattern: str) -> str:
    """Translate a glob pattern into a regular expression.

    A wildcard before a fixed part takes its first match, so that no name makes the search slow.
    """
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


def _compile_places(patterns: Sequence[str], homes: Homes) -> re.Pattern[str]:
    """Match the patterns that are whole paths, and the others right below a home directory."""
    whole = [each for each in patterns if each.startswith("/")]
    relative = [each for each in patterns if not each.startswith("/")]
    anywhere = compile_patterns([*whole, *homes.elsewhere(relative)]).pattern
    in_a_home = compile_patterns([f"/{each}" for each in relative]).pattern
    return re.compile(f"(?:{homes.pattern})(?:{in_a_home})|{anywhere}", re.DOTALL)


class Rules:
    """Decides which changes `pack_diff` drops. `resolve` follows the sandbox's links."""

    def __init__(
        self,
        exclude: Sequence[str],
        keep: Sequence[str],
        resolve: Callable[[str], str],
        homes: Homes,
    ) -> None:
        self._exclude = compile_patterns(with_real_paths(exclude, resolve))
        self._keep = compile_patterns(with_real_paths(keep, resolve))
        self._temporary = compile_patterns(_TEMPORARY)
        self._history = _compile_places(_HISTORY, homes)
        self._logins = _compile_places(LOGINS, homes)
        self._configuration = _compile_places(CONFIGURATION, homes)
        self._homes = homes
        patterns = (self._exclude, self._keep, self._history, self._logins, self._configuration)
        self.description = "\0".join(each.pattern for each in patterns)
        """Rules with the same description give the same verdict on the same file."""
        self.judged_by_git: list[str] = []
        """The paths for which that is not so, since the verdict depends on a git index too."""

    def hides_original(self, path: str, why: str | None) -> bool:
        """Tell whether the image's own version of a dropped file must not show again."""
        if why == "credentials" and self._configuration.fullmatch(path):
            return self._homes.image_holds_credential(path)
        return why in _PRIVATE

    def verdict(self, path: str, of_parent: str | None) -> str | None:
        """Give the reason to drop a path: None if there is none, and "" if `keep` has matched."""
        if of_parent == EXCLUDED or self._exclude.fullmatch(path):
            return EXCLUDED
        if of_parent == "" or self._keep.fullmatch(path):
            return ""
        if self._temporary.fullmatch(path):
            return "temporary"
        why = of_parent
        if self._history.fullmatch(path):
            why = "history"
        elif self._logins.fullmatch(path) or (
            self._configuration.fullmatch(path) and self._homes.holds_credential(path)
        ):
            why = "credentials"
        if why not in _PRIVATE:
            return why
        self.judged_by_git.append(path)
        return None if self._homes.is_tracked(path) else why
