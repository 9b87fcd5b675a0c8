"""Communication between ranks, in which every wait is watched.

`Endpoint` connects a group of ranks, `Tree` adds JSON values, and `Communicator` adds tensors.
`collectives` moves many tensors at once, and `Control` is how ranks agree or fail together.
`watchdog` turns a wait that cannot end into an error.
"""
