"""The programs that the Helm chart's pods run, as `python -m dsec.tools.pods COMMAND`.

A node is two pods, as it is two units under systemd. The *sandboxes' pod* lends its cgroup to the
sandboxes, and drains the node before it stops. The *daemon's pod* runs `dsecd`, and can be replaced
while the sandboxes run. The two find each other through files on the host.
"""
