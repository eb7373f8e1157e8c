"""Lets `python -m dsec.dsecd` run the daemon."""

from dsec.dsecd.main import main

main()
