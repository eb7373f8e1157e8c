"""What clients can ask of a node or a coordinator.

`operations` is the table of all operations, which the SDK, the daemon and the coordinator share.
`requests` has the arguments of each operation, `fields` the checks on those arguments, and
`decoding` turns a map from the wire into a checked request. `libdsec.wire` has the framing.
"""
