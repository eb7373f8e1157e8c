"""mini-swe-agent's SWE-bench batch on DSec. It takes the options of `mini-extra swebench`."""

import threading
from pathlib import Path
from typing import Any

from minisweagent.run.benchmarks import swebench

from libdsec.adapters.minisweagent import DSecEnvironment
from libdsec.errors import DSecError

_process_instance = swebench.process_instance
_update_preds_file = swebench.update_preds_file
_current = threading.local()
"""Holds the `environment` of the instance that this thread is running."""


class BatchEnvironment(DSecEnvironment):
    """An environment that records itself in `_current`, so that we can stop and check it.

    mini-swe-agent's runner does neither.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        _current.environment = self


def update_preds_file(output_path: Path, instance_id: str, *prediction: Any) -> None:
    """Save a prediction only if the agent had a sandbox, and the platform did not fail it.

    An empty prediction would count as the agent's failure. With none, the next run tries again.
    """
    if _current.environment is None:
        swebench.logger.warning(f"{instance_id} gets no prediction: its sandbox did not start")
        return
    try:
        _current.environment.cleanup()
    except DSecError as error:
        swebench.logger.warning(f"{instance_id} gets no prediction: {error}")
    else:
        _update_preds_file(output_path, instance_id, *prediction)


def process_instance(instance: Any, output_dir: Path, config: Any, progress_manager: Any) -> None:
    """Run one instance as the runner does, in a sandbox of the instance's image."""
    ours = {
        "environment_class": f"{__name__}.{BatchEnvironment.__name__}",
        "image": swebench.get_swebench_docker_image_name(instance),
    }
    given = config.get("environment", {}).get("run_args")
    if not given or isinstance(given, dict):
        given = given or {}
        labels = {"task": instance["instance_id"]} | given.get("labels", {})
        ours["run_args"] = {"job": output_dir.absolute().name} | given | {"labels": labels}
    config = config | {"environment": config.get("environment", {}) | ours}
    _current.environment = None
    try:
        _process_instance(instance, output_dir, config, progress_manager)
    finally:
        if _current.environment:  # in case the runner has failed before it got to the prediction
            _current.environment.cleanup()


if __name__ == "__main__":
    swebench.process_instance = process_instance
    swebench.update_preds_file = update_preds_file
    swebench.app()
