"""A sharded model is refused by whatever would train it as if it were not."""

import os
from unittest import mock

import pytest
import torch
from ranks import on_ranks, rank
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardweave as sw
from shardweave.errors import UsageError


def launched():
    """The variables that torchrun sets. Frameworks change them, and other tests share the ranks."""
    told = {"LOCAL_RANK": str(rank()), "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    return mock.patch.dict(os.environ, told | offline)


def sharded():
    return sw.shard(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), sw.init())


@on_ranks(2)
def test_ddp_is_refused_unless_it_leaves_the_sharded_part_alone():
    outer = nn.Sequential(sharded(), nn.Linear(4, 4))
    for model in (sharded(), outer):
        with pytest.raises(UsageError, match=r"already averages.*init\(replicate=-1, shard=1\)"):
            DistributedDataParallel(model)
    outer._ddp_params_and_buffers_to_ignore = [name for name, _ in outer[0].named_parameters("0")]
    assert DistributedDataParallel(outer)(torch.ones(1, 4)).shape == (1, 4)


@on_ranks(2)
def test_a_device_map_is_still_an_ordinary_attribute():
    class Asking(nn.Linear):
        def forward(self, x):
            return super().forward(x) * hasattr(self, "hf_device_map")

    model = sw.shard(Asking(4, 4), sw.init())
    assert not torch.compile(model, backend="eager", fullgraph=True)(torch.ones(4)).any()
    model.hf_device_map = {"": "cpu"}
    assert model.hf_device_map == {"": "cpu"}
    del model.hf_device_map
    assert not hasattr(model, "hf_device_map")


@on_ranks(2)
def test_accelerate_and_the_trainers_name_their_integrations(tmp_path):
    with launched():
        import accelerate
        import transformers

        class Subclass(transformers.Trainer):
            """As TRL's trainers are."""

        try:
            accelerator = accelerate.Accelerator(cpu=True)
            for model in (sharded(), nn.Sequential(sharded())):
                with pytest.raises(UsageError, match=r"integrations\.accelerate\.Accelerator"):
                    accelerator.prepare(model)
                assert accelerator.prepare_model(model, evaluation_mode=True) is model
            arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
            for kind in (transformers.Trainer, Subclass):
                with pytest.raises(UsageError, match=r"transformers\.Trainer, or with_shardweave"):
                    kind(sharded(), arguments, train_dataset=[{"input": torch.ones(4)}] * 4).train()
        finally:
            accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


@on_ranks(2)
def test_lightning_names_its_integration():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = sharded()

        def training_step(self, batch):
            return self.net(batch).sum()

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    for action, devices in (("fit", 2), ("validate", 2), ("fit", 1)):
        with launched():
            trainer = lightning.Trainer(accelerator="cpu", devices=devices, barebones=True)
            with pytest.raises(UsageError, match=r"integrations\.lightning\.Strategy"):
                getattr(trainer, action)(Module(), [torch.ones(1, 4)])
