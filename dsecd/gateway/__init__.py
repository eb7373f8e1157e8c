"""The process that carries sandboxes' traffic: their resolver, proxy and package services.

The router's firewall redirects sandboxes' packets here, and `server.py` accepts them.
`connections.py` proxies TCP, `datagrams.py` proxies UDP, `resolver.py` answers DNS queries, and
`services/` serves package indexes. `sandboxes.py` holds each sandbox's rules. `waits.py`,
`probes.py` and `outage_log.py` record when the network has failed a sandbox.
"""
