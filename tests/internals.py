"""The parts of a `Step` that tests look into, reached in one place."""


def graph_of(step):
    """The one that was used last."""
    return step._graphs.cache.graphs[0].graph


def regions_of(step):
    prepared, _ = step._graphs.prepared(step._graphs.cache.graphs[0])
    return prepared.regions(step.plan.choices.levels)


def captures(step):
    return step._graphs.cache.captures


def compilations(step):
    return step._kernels.compilations
