"""Which dimensions of a graph are the same axis, and what follows from splitting one.

Chunked losses split the token axis in time. Tensor parallelism splits heads, hidden units and the
vocabulary among ranks. Both know operators only through the rules here.
"""
