"""The tensors that the user of a sharded model sees, and what torch's functions do to them.

A parameter, its gradient and whatever is computed from them elementwise stay sharded. Any other
function is given unsharded tensors, and what it edits goes back into the shards.
"""
