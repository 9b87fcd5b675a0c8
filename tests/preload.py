"""Imported once, before ranks are forked, so that starting one costs no seconds."""

import contextlib
import gc
import importlib
import shutil

FAMILIES = ("llama", "gpt2", "bert", "t5", "mixtral", "vit", "resnet")
MODULES = (
    *("shardweave.api", "shardweave.checkpoint.loading", "pytest", "strict", "peft"),
    *("torch._dynamo", "torch._inductor.compile_fx"),
    *(f"transformers.models.{name}.modeling_{name}" for name in FAMILIES),
)

gc.disable()
for name in MODULES:
    with contextlib.suppress(ImportError):
        importlib.import_module(name)
# A process's first compilation takes ten seconds more than its second, and a fork inherits that.
if shutil.which("g++"):
    import torch

    torch.compile(lambda x: x.sin() + 1)(torch.ones(2))
    torch._dynamo.reset()
# Walking torch's objects again and again is a fifth of a small test.
gc.freeze()
gc.set_threshold(50_000)
gc.enable()
