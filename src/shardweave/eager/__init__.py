"""The drop-in: a sharded model that runs eagerly, and gathers its parameters as it reads them."""
