"""The names of test hooks, which are files that a test runner loads by itself."""

import fnmatch
import posixpath

MAX_COMPARED_BYTES = 1 << 20
"""A larger hook counts as changed whenever it has been written."""
MAX_STARTING_HOOKS = 256

PYTHON_STARTUP = ("sitecustomize", "sitecustomize.*", "usercustomize", "usercustomize.*")
PATTERNS = (
    *PYTHON_STARTUP,
    *("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"),
    *("pyproject.toml", "setup.cfg", "tox.ini"),
    *("package.json", ".npmrc", "jest.config.*", "jest.setup.*", "vitest.config.*"),
    *("vitest.workspace.*", ".mocharc.*", "karma.conf.*", "babel.config.*", ".babelrc*"),
    *("bunfig.toml", ".rspec", "spec_helper.rb", "rails_helper.rb", "test_helper.rb"),
    *("phpunit.xml", "phpunit.xml.dist", "phpunit.dist.xml", ".proverc", "*_test.go"),
    *(".cargo/config", ".cargo/config.toml", ".config/nextest.toml", ".mvn/*.config"),
    *(".mvn/extensions.xml", "junit-platform.properties", "META-INF/services/org.junit.*"),
)
_LAST_NAMES = (*map(posixpath.basename, PATTERNS), "entry_points.txt", "*.pth")


def may_be_a_hook(path: str) -> bool:
    """Tell by a file's last name whether it could be a hook. The node makes the full judgement."""
    return any(fnmatch.fnmatchcase(posixpath.basename(path), each) for each in _LAST_NAMES)
