"""Runs dsecd with a planted fault: action N of the plan fails if `pids_limit` is N + 1."""

from dsec.dsecd.main import main
from dsec.isolation.container_plan import ContainerPlanner
from dsec.isolation.plan import CWD
from libdsec import NotFound

real_plan = ContainerPlanner.plan


def plan(self, spec, ids, start):
    """Return the real plan, with the chosen action replaced by one that must fail."""
    actions = real_plan(self, spec, ids, start)
    if (index := spec.limits.pids - 1) < 1000:
        if index >= len(actions):
            raise NotFound("the plan has no more actions")
        actions[index] = ("chdir", CWD, f"/planted/fault/{index}")
    return actions


ContainerPlanner.plan = plan
main()
