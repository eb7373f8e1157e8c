"""Starts `dsecctl`. Most of a quick subcommand's time goes on imports."""

import gc


def start() -> None:
    gc.disable()  # Imports make no garbage. `main` turns this on again once they are done.
    from dsec.tools.dsecctl.main import main

    main()
