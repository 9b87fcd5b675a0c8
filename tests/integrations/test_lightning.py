"""Two ranks with batches of 4, against stock Lightning in this process with batches of 8."""

import os
import sys
import types
import warnings
from unittest import mock

import lightning
import numpy as np
import pytest
import ranks
import torch
import torchmetrics
from lightning.pytorch import callbacks, plugins
from lightning.pytorch.tuner import Tuner
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import shardweave as sw
from shardweave.errors import RankError, UsageError
from shardweave.integrations.lightning import Strategy

from . import training

pytestmark = pytest.mark.filterwarnings("ignore")


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Dropout(dropout)) for _ in range(2))
        )
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.blocks(x))


class Module(lightning.LightningModule):
    """It has no `forward`, and its steps read a parameter of its own."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.net, self.scale = Net(dropout), nn.Parameter(torch.ones(3))
        self.f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")
        self.area = torchmetrics.AUROC("multiclass", num_classes=3)
        self.size = torchmetrics.MeanSquaredError(squared=False)
        self.errors = []

    def loss(self, batch):
        logits = self.net(batch[0]) * self.scale
        return nn.functional.cross_entropy(logits, batch[1]), logits

    def training_step(self, batch):
        loss, logits = self.loss(batch)
        self.f1(logits, batch[1])
        self.size(logits, torch.zeros_like(logits))
        self.log_dict({"loss": loss, "f1": self.f1, "size": self.size}, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss, logits = self.loss(batch)
        wrong = logits.argmax(1) != batch[1]
        self.errors.append(wrong)
        self.log("val", loss)
        self.log("worst", logits.max(), reduce_fx="max", sync_dist=True)
        self.log("rows", float(len(logits)), reduce_fx="sum")
        if not dataloader_idx:
            self.area.update(logits, batch[1])
            self.log("area", self.area)

    def on_validation_epoch_end(self):
        wrong = sum(each.sum() for each in self.errors)
        self.log("wrong", float(wrong), reduce_fx="sum", sync_dist=True)
        self.errors.clear()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def predict_step(self, batch):
        return self.loss(batch)[1]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9 if steps else 1)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        first, second = self.optimizers()
        first.zero_grad()
        self.manual_backward(self.loss(batch)[0])
        self.clip_gradients(first, 0.1, "norm")
        first.step()

        def closure():
            second.zero_grad()
            loss = self.loss(batch)[0]
            self.manual_backward(loss)
            return loss

        with self.toggled_optimizer(second):
            second.step(closure=closure)

    def configure_optimizers(self):
        return [
            torch.optim.SGD(self.net.parameters(), lr=0.5, momentum=0.9),
            torch.optim.LBFGS([self.scale], lr=0.1, max_iter=2, line_search_fn="strong_wolfe"),
        ]


class Late(Module):
    def __init__(self, device="cpu"):
        super().__init__()
        self.net, self.place = None, device

    def configure_model(self):
        if self.net is None:
            with torch.device(self.place):
                self.net = Net()


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class History(lightning.Callback):
    def __init__(self):
        self.seen = {}

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.seen[f"step {len(self.seen)}"] = dict(trainer.callback_metrics) | (outputs or {})

    def on_train_epoch_end(self, trainer, module):
        self.seen[f"epoch {len(self.seen)}"] = dict(trainer.callback_metrics)


def is_rank():
    return "RANK" in os.environ


def rows(count):
    generator = torch.Generator().manual_seed(count)
    inputs = torch.randn(count, 6, generator=generator, dtype=torch.float64)
    return TensorDataset(inputs, torch.arange(count) % 3)


def loader(data, **options):
    data = rows(data) if isinstance(data, int) else data
    return DataLoader(data, 4 if is_rank() else 8, **options)


def new(kind=Module, *args):
    torch.manual_seed(0)
    return kind(*args)


def trainer(strategy="shardweave", **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(c, callbacks.Checkpoint) for c in options.get("callbacks", ()))
    defaults = {"accelerator": "cpu", "max_epochs": 2, "enable_checkpointing": saves}
    if "plugins" not in options:
        defaults["precision"] = "64-true"
    if is_rank():
        defaults |= {"strategy": strategy, "devices": 2}
    return lightning.Trainer(**quiet | defaults | options)


def weights(module):
    return sw.full_state_dict(module)


def on_a_rank(job, **arguments):
    told = {"LOCAL_RANK": str(ranks.rank())}
    with mock.patch.dict(os.environ, told), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", sw.ShardweaveWarning)
        return as_lists(job(**arguments))


def as_lists(result):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.tolist, result)


def on_two(job, **arguments):
    first, second = ranks.run(2, on_a_rank, job=job, **arguments)
    assert first == second
    return first


def assert_same(ours, theirs, tolerance=1e-6):
    """Lightning keeps what is logged in fp32."""
    torch.testing.assert_close(as_lists(ours), as_lists(theirs), rtol=tolerance, atol=tolerance)


def assert_as_stock(job, tolerance=1e-6, **arguments):
    assert_same(on_two(job, **arguments), job(**arguments), tolerance)


def whole_run(train_rows, layout, options):
    module, history = new(), History()
    run = trainer(Strategy(**layout), callbacks=[history], **options)
    run.fit(module, loader(train_rows, shuffle=True), loader(11))
    return {
        "history": history.seen,
        "weights": weights(module),
        "validate": run.validate(module, [loader(3), loader(13)], verbose=False),
        "test": run.test(module, loader(Stream(rows(10))), verbose=False),
        "predict": torch.cat(run.predict(module, loader(11))),
    }


@pytest.mark.parametrize(
    ("train_rows", "layout", "options"),
    [
        (19, {}, {"gradient_clip_val": 0.1, "accumulate_grad_batches": 2}),
        (
            22,
            {"replicate": 2, "shard": 1},
            {
                "gradient_clip_val": 0.02,
                "gradient_clip_algorithm": "value",
                "accumulate_grad_batches": 3,
            },
        ),
    ],
    ids=["a filler", "a short batch"],
)
def test_fit_validate_test_and_predict(train_rows, layout, options):
    assert_as_stock(whole_run, train_rows=train_rows, layout=layout, options=options)


def as_on_gpus():
    """Lightning evaluates in inference mode, unless it finds gloo."""
    with mock.patch("lightning.pytorch.loops.utilities._distributed_is_initialized", lambda: False):
        return whole_run(19, {}, {"gradient_clip_val": 0.1, "max_epochs": 1})


def test_under_the_rules_of_nccl(strict_backend):
    assert_as_stock(as_on_gpus)


def other_ways_to_train():
    manual, streamed, split, averaged = new(Manual), new(), new(), new()
    trainer().fit(manual, loader(19))
    trainer().fit(streamed, loader(Stream(rows(19))))
    sampler = DistributedSampler(rows(16), shuffle=False) if is_rank() else None
    trainer().fit(split, loader(16, sampler=sampler))
    trainer(callbacks=[callbacks.WeightAveraging()]).fit(averaged, loader(11), loader(3))
    trainer().fit(averaged, loader(11))
    return [weights(each) for each in (manual, streamed, split, averaged)]


def tuned(folder):
    module, tuner = new(Plain).double(), Tuner(trainer(default_root_dir=folder))
    return tuner.lr_find(module, loader(11), num_training=4, update_attr=False).results


def test_the_tuner_which_swaps_the_callbacks(tmp_path):
    assert_as_stock(tuned, folder=tmp_path)


def test_manual_optimization_streams_own_samplers_and_a_second_fit():
    assert_as_stock(other_ways_to_train, tolerance=1e-9)


class Plain(Module):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def in_low_precision(precision):
    module, (inputs, labels) = new(Plain), rows(11).tensors
    options = {"precision": precision}
    if precision == "16-mixed":  # On a CPU, Lightning would take bf16 for the name alone.
        # The first step overflows by far, and the others do not.
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-32)
        options = {"plugins": plugins.MixedPrecision(precision, "cpu", scaler)}
    data = loader(TensorDataset(inputs.float(), labels))
    trainer(gradient_clip_val=0.5, **options).fit(module, data)
    return weights(module), module.scale.element_size()


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "16-mixed"])
def test_precision(precision):
    rounding = torch.finfo(torch.float16 if precision == "16-mixed" else torch.bfloat16).eps
    assert_as_stock(in_low_precision, tolerance=rounding, precision=precision)


def saving_run(folder):
    best = callbacks.ModelCheckpoint(
        folder, "{epoch}-{val:.4f}", "val", save_top_k=2, save_last=True
    )
    light = callbacks.ModelCheckpoint(folder, "light", save_weights_only=True)
    stop = callbacks.EarlyStopping("val", min_delta=1.0, patience=2)
    module, run = new(), trainer(callbacks=[best, light, stop], max_epochs=9)
    run.fit(module, loader(19), loader(11))
    run.save_checkpoint(folder / "own.ckpt")
    final = weights(module)
    return final, run.validate(module, loader(11), ckpt_path="best", verbose=False)


def resumed(path, layout):
    module = new().double()  # Or stock Lightning would round the weights as it loads them.
    trainer(Strategy(**layout), max_epochs=4).fit(module, loader(19), ckpt_path=path)
    return weights(module)


def test_checkpoints_are_those_of_stock_lightning(tmp_path):
    ours, stock = tmp_path / "ours", tmp_path / "stock"
    expected = saving_run(stock)
    assert_same(on_two(saving_run, folder=ours), expected)
    names = sorted(os.listdir(stock))
    assert sorted(os.listdir(ours)) == names and len(names) == 5
    for name in names:
        saved, reference = (torch.load(each / name, weights_only=True) for each in (ours, stock))
        assert reference.keys() == saved.keys() - {"shardweave"}
        torch.testing.assert_close(saved["state_dict"], reference["state_dict"])
        for own, other in zip(*(each.get("optimizer_states", ()) for each in (saved, reference))):
            torch.testing.assert_close(own["state"], other["state"])
    assert_same(Module.load_from_checkpoint(ours / "own.ckpt").state_dict(), expected[0])

    continued = resumed(stock / "own.ckpt", {})
    assert_same(resumed(ours / "own.ckpt", {}), continued, 1e-9)
    assert_same(on_two(resumed, path=stock / "own.ckpt", layout={}), continued, 1e-9)
    other_layout = {"replicate": 2, "shard": 1}
    assert_same(on_two(resumed, path=ours / "own.ckpt", layout=other_layout), continued, 1e-9)


def interrupted_and_not(folder, own_generator, length):
    def final_weights(seed, saving=(), path=None):
        torch.manual_seed(seed)
        module, generator = Module(0.3), torch.Generator().manual_seed(seed)
        data = loader(19, shuffle=True, generator=generator if own_generator else None)
        trainer(callbacks=list(saving), **length).fit(module, data, loader(3), ckpt_path=path)
        return weights(module)

    by_epoch = callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    by_step = callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)
    early = callbacks.ModelCheckpoint(
        folder, "val-{epoch}", "val", save_top_k=-1, save_on_train_epoch_end=False
    )
    straight = final_weights(0, [by_epoch, by_step, early])
    names = ["epoch=0", "val-epoch=0", "step=3", "step=4"]
    return straight, {name: final_weights(1, path=folder / f"{name}.ckpt") for name in names}


@pytest.mark.parametrize(
    ("own_generator", "length"),
    [(False, {"max_epochs": 2}), (True, {"max_steps": 6, "max_epochs": None})],
)
def test_resuming_is_exact_with_shuffling_and_dropout(tmp_path, own_generator, length):
    straight, by_name = on_two(
        interrupted_and_not, folder=tmp_path, own_generator=own_generator, length=length
    )
    assert [name for name, result in by_name.items() if result != straight] == []


def built_late(folder):
    module = new(Late, "meta" if is_rank() else "cpu")
    run = trainer(Strategy(weights=folder / "start.safetensors"))
    if not is_rank():
        module.configure_model()
        save_file(module.state_dict(), folder / "start.safetensors")
    run.fit(module, loader(11))
    run.save_checkpoint(folder / "late.ckpt")
    again = new(Late, module.place)
    results = trainer().validate(again, loader(11), ckpt_path=folder / "late.ckpt", verbose=False)
    return weights(module), results, run.validate(module, loader(11), verbose=False)


def test_a_model_on_the_meta_device(tmp_path):
    expected = built_late(tmp_path)
    assert_same(on_two(built_late, folder=tmp_path), expected)


def written_and_stopped():
    class Writer(callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            written.extend(indices)

        def write_on_epoch_end(self, trainer, module, predictions, indices):
            assert list(map(len, predictions)) == list(map(len, indices[0]))
            assert [row for batch in indices[0] for row in batch] == written

    class Stopping(Module):
        def on_train_batch_end(self, *_):
            self.trainer.should_stop = self.global_rank == 1

    written = []
    trainer(callbacks=[Writer("batch_and_epoch")]).predict(new(), loader(11))
    assert written == [[0, 1, 2, 3, 8, 9, 10], [4, 5, 6, 7]][ranks.rank()]
    run = trainer()
    run.fit(new(Stopping), loader(19))
    return run.global_step


def test_writers_get_each_row_once_and_one_rank_stops_all():
    assert on_two(written_and_stopped) == 1


def refusals(folder):
    class Iterating(Module):
        def training_step(self, dataloader_iter):
            raise AssertionError

    class Holding(Module):
        def __init__(self, net):
            super().__init__()
            self.hparams["net"] = self.net = net

    class Gathering(Module):
        def on_validation_epoch_end(self):
            self.all_gather(torch.cat(self.errors))

    class Differing(Module):
        def on_validation_epoch_end(self):
            self.log(self.name(), float(self.global_rank))

    class Unweighted(Manual):
        def training_step(self, batch):
            self.loss(batch)[0].backward()
            self.optimizers()[0].step()

    def refused(words, run, module=None, data=None, error=UsageError):
        with pytest.raises(error, match=words):
            run.fit(module or new(), data or loader(11), loader(11))

    mesh = sw.init()
    refused("val_check_interval", trainer(val_check_interval="00:00:00:01"))
    refused("sync_batchnorm", trainer(sync_batchnorm=True))
    on_exception = callbacks.ModelCheckpoint(folder, save_on_exception=True)
    refused("save_on_exception", trainer(callbacks=[on_exception]))
    refused("device='cuda'", trainer(Strategy(device="cuda")))
    refused("make 1 ranks", trainer(devices=1))
    refused("dataloader_iter", trainer(), new(Iterating))
    refused("ignore=", trainer(callbacks=[callbacks.ModelCheckpoint(folder)]), Holding(Net()))
    refused("cannot be dealt", trainer(), data=iter([rows(4).tensors]))
    refused("drop_last=True", trainer(), data=[loader(11), loader(16)])
    refused("manual_backward", trainer(), new(Unweighted))
    refused("CatMetric", trainer(), new(Gathering))
    Differing.name = lambda self: "one"
    refused("differ between ranks", trainer(), new(Differing), error=sw.ShardweaveWarning)
    Differing.name = lambda self: f"of {self.global_rank}"
    refused("rank_zero_only", trainer(), new(Differing), error=RankError)
    module = sw.shard(new(), mesh)
    refused("sharded already", trainer(Strategy(replicate=2, shard=1)), module)
    module = new()
    sw.shard(module.net, mesh)
    refused("but not scale", trainer(), module)
    module = new()
    module.net.head = nn.BatchNorm1d(6)
    refused("BatchNorm", trainer(), module, error=sw.ShardweaveWarning)


def test_what_cannot_be_honoured_is_refused_by_name(tmp_path):
    on_two(refusals, folder=tmp_path)
    for options, words in (
        ({"pipeline": 2}, "pipeline"),
        ({"tensor": 2}, "tensor needs a captured step"),
        ({"wrapp": "auto"}, "mean 'wrap'"),
    ):
        with pytest.raises(UsageError, match=words):
            Strategy(**options)


class Language(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = training.llama()

    def training_step(self, batch):
        loss = self.model(**batch).loss
        self.log("loss", loss, on_step=True, on_epoch=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)


def language_model():
    module, run = Language(), trainer(accumulate_grad_batches=2)
    run.fit(module, DataLoader(training.rows(19), 8 // run.world_size))
    return sw.full_state_dict(module), dict(run.callback_metrics)


def test_a_models_own_loss_is_the_mean_over_all_ranks_tokens():
    assert_as_stock(language_model)


class Totals(Module):
    def on_validation_start(self):
        self.counts, self.meter = np.zeros(1), types.SimpleNamespace(rows=0)

    def validation_step(self, batch):
        self.counts += len(batch[1])
        self.meter.rows += len(batch[1])


def totals():
    module = new(Totals)
    trainer().validate(module, loader(11), verbose=False)
    assert module.counts[0] == module.meter.rows == [7, 4][ranks.rank()]


def test_a_filler_adds_nothing_to_arrays_and_meters():
    on_two(totals)


def test_a_missing_library_names_the_extra():
    with mock.patch.dict(sys.modules, {"lightning.pytorch": None}):
        del sys.modules["shardweave.integrations.lightning"]
        with pytest.raises(UsageError, match="'lightning' extra"):
            import shardweave.integrations.lightning  # noqa: F401
