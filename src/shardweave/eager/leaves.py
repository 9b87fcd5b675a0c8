"""Under any torch.fx tracer a sharded module is a leaf, so tracing issues no collective."""

from typing import Any

from torch import fx, nn

from shardweave.errors import UsageError
from shardweave.state.sharding import BINDING
from shardweave.wrap import names


def is_leaf(module: nn.Module, qualified_name: str = "") -> bool:
    """Whether a tracer should not trace into `module`. Fits `Tracer.is_leaf_module`."""
    bound = vars(module).get(BINDING)
    # TorchRec's pipeline must be able to trace down to the tables that it has sharded itself.
    return bound is not None and not any(
        names.is_within(n, bound.name) for n in bound.sharding.leave
    )


def traced_call(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> fx.Proxy | None:
    """The call as one node, or None if it is not being traced from outside."""
    found: list[fx.Proxy] = []
    fx.node.map_aggregate(
        (args, kwargs), lambda x: found.append(x) if isinstance(x, fx.Proxy) else x
    )
    if not found:
        return None
    tracer: Any = found[0].tracer  # Declared as a base class that lacks `root`.
    if tracer.root is module:
        return None
    node: fx.Proxy = tracer.create_proxy("call_module", tracer.path_of_module(module), args, kwargs)
    return node


def traced_read(module: nn.Module, attribute: str) -> object:
    """A node that reads the parameter when the traced module runs."""
    direct: object = nn.Module.__getattr__(module, attribute)  # The tracer has patched this.
    if not isinstance(direct, fx.Proxy):
        return direct
    tracer: Any = direct.tracer
    if tracer.root is module:
        raise UsageError(
            f"Cannot trace into a sharded module that reads its own parameter {attribute!r}. "
            "Trace a module that contains it, or trace first and shard the result."
        )
    if direct.node in list(tracer.graph.nodes):
        tracer.graph.erase_node(direct.node)
    owner = tracer.create_proxy("get_attr", tracer.path_of_module(module), (), {})
    return tracer.create_proxy("call_function", getattr, (owner, attribute), {})
