"""The tensors that a sharded model shows its user, and what torch's functions do to them.

A parameter, its gradient and whatever is computed from them value by value stay in shards. Any other
function is given the whole tensors, and what it edits goes back into the shards.
"""
