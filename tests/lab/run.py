"""The lab: runs tests in a QEMU guest that has what the host may lack, such as systemd or KVM."""

import shlex
import sys
from pathlib import Path

import click

CHECKOUT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(CHECKOUT / "tests"))

from dsec.tools.harness.bounded_run import bounded_run  # noqa: E402
from lab import distribution, shared_root  # noqa: E402

USUAL = ["tests/conformance/test_isolation.py", "tests/conformance/test_limits.py"]
USUAL += ["tests/lab/in_guest.py"]
UNDER_KVM = ["tests/lab/under_kvm.py"]
UNDER_SYSTEMD = ["tests/lab/under_systemd.py"]
FROM_THE_RELEASE = "tests/lab/upgrade.py"


def _topology(series, numa, kvm):
    if kvm:
        return "kvm"
    if numa:
        return "numa"
    return "threads" if series == "core" else "plain"


@click.command(context_settings={"ignore_unknown_options": True})
@click.option("--kernel", "series", help="6.12, which is the default, or 6.1, or core.")
@click.option("--numa", is_flag=True, help="Give the guest two NUMA nodes of two CPUs.")
@click.option("--kvm", is_flag=True, help="Give the guest KVM, and what VMs boot.")
@click.option("--systemd", is_flag=True, help="Boot a whole Debian, with its own kernel.")
@click.option("--debian", default="12", type=click.Choice([*distribution.SUITES]), help="Which.")
@click.option("--minutes", default=60, show_default=True, help="The guest's time limit.")
@click.argument("arguments", nargs=-1)
def main(series, numa, kvm, systemd, debian, minutes, arguments):
    """Run `pytest ARGUMENTS` in a guest. By default, run the tests that need that kind of guest."""
    if (systemd and (series or numa or kvm)) or (kvm and numa):
        raise click.UsageError("these options describe different guests")
    with bounded_run(CHECKOUT / "build/vitals.log", shlex.join(["lab", *arguments])) as lab:
        scratch = lab.make_directory(Path("/var/tmp"), "dsec-lab-")
        if systemd:
            arguments = arguments or [FROM_THE_RELEASE, *UNDER_SYSTEMD]
            with_release = FROM_THE_RELEASE in arguments
            code = distribution.run_tests(
                scratch, debian, minutes, arguments, with_release=with_release
            )
        else:
            arguments = arguments or (UNDER_KVM if kvm else USUAL)
            topology = _topology(series, numa, kvm)
            code = shared_root.run_tests(scratch, series or "6.12", topology, minutes, arguments)
    sys.exit(code)


if __name__ == "__main__":
    main(prog_name="tools/dev lab")
