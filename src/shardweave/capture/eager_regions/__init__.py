"""Modules that run as Python inside a captured step, each call as one opaque node.

`tracing` puts such a node into the graph, after `probing` has learnt what the call returns.
`running` is what the node does in a step, with the `arguments` that were traced.
"""
