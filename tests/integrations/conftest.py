import os

# TRL reports each trainer to the hub unless it is told not to.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
