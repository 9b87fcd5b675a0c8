"""Second names for two functions of `state`."""

from shardweave.state.clipping import clip_grad_norm_
from shardweave.state.state_dicts import full_state_dict

__all__ = ["clip_grad_norm_", "full_state_dict"]
