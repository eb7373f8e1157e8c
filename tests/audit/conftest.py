"""The fixtures for the tests of `dsecctl task audit`."""

import json

import pytest


@pytest.fixture
def audit(dsecctl):
    """Return a function that audits tasks, and gives each one's holes by their checks."""

    def audit(*words, busy=False, **options):
        brief = () if busy else ("--repeats=1", "--skip=busy-node")
        done = dsecctl("task", "audit", "--json", *brief, *words, timeout=500, **options)
        assert done.returncode in (0, 1), done.stdout + done.stderr
        reports = json.loads(done.stdout)
        holes = {
            each["task"]: {x["check"]: x for x in each["findings"] if x["status"] == "hole"}
            for each in reports
        }
        assert done.returncode == any(holes.values())
        assert all(x["remedy"] for each in holes.values() for x in each.values())
        return holes

    return audit
