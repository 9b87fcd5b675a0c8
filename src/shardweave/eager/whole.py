"""The former home of `full_state_dict`, which is in `state.state_dicts`."""

from shardweave.state.state_dicts import full_state_dict

__all__ = ["full_state_dict"]
