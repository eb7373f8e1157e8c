"""Runs `dsecctl` as `python -m dsec.tools.dsecctl`."""

from dsec.tools.dsecctl.main import main

main(prog_name="dsecctl")
