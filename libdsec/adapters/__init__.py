"""Adapters, which offer DSec through the interfaces of other frameworks.

Each public module is named after the package that it needs. The private modules hold what several
of them share, such as Docker Compose files and the handling of platform faults.
"""
