"""A model's parameters and buffers as they are stored: placing, loading, collecting and clipping."""
