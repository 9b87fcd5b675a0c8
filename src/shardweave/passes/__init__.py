"""The passes that take a captured graph to one that can be cut, planned and run.

A pass is a function that edits a graph in place. docs/architecture.md says how to add one.
"""

from collections.abc import Callable

from shardweave.dump import Dump
from shardweave.ir import Graph
from shardweave.ir.verifying import verify
from shardweave.passes import (
    accumulation,
    backward,
    chunks,
    cleanup,
    embeddings,
    experts,
    products,
    scales,
    segments,
    sequences,
    tensor,
)
from shardweave.passes.context import Context

Pass = Callable[[Graph, Context], None]

PASSES: list[Pass] = [
    backward.split_convolution_gradients,
    backward.split_gradient_sums,
    cleanup.remove_dead_code,
    cleanup.upload_literals,
    segments.merge_segments,
    sequences.split_sequences,
    tensor.split_tensors,
    sequences.merge_exchanges,
    chunks.chunk_losses,
    scales.scale_narrow_operands,
    backward.defer_weight_gradients,
    experts.spread_experts,
    embeddings.exchange_embedding_rows,
    accumulation.accumulate_in_place,
    products.multiply_outer_products,
    products.choose_matmul_library,
    products.transpose_narrow_products,
    cleanup.remove_dead_code,
]


def run(graph: Graph, context: Context) -> None:
    """While dumping, the graph is also verified after each pass, to name the one at fault."""
    dump = Dump.open("graph")
    if dump:
        dump.write("capture", graph)
    for rewrite in PASSES:
        rewrite(graph, context)
        graph.renumber()
        if dump:
            dump.write(rewrite.__name__, graph)
            verify(graph, f"the pass {rewrite.__name__}")
    verify(graph, "its passes (set SHARDWEAVE_DUMP to learn which)")
