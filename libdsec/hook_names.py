"""The names of test hooks, which are files that a test runner loads by itself."""

from pathlib import PurePosixPath

MAX_COMPARED_BYTES = 1 << 20
"""A larger hook counts as changed whenever it has been written."""
MAX_STARTING_HOOKS = 4096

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


def may_be_a_hook(path: str, content: bytes) -> bool:
    """Tell whether the node could compare an agent's hook with this file. It has the last word."""
    if path.startswith("~") or len(content) > MAX_COMPARED_BYTES:
        return False
    return any(map(PurePosixPath(path).match, (*PATTERNS, "entry_points.txt", "*.pth")))
