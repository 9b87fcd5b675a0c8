"""shardweave's Accelerator on ranks, beside Accelerate's own in one process with their whole batch."""

import copy
import itertools

import accelerate
import numpy as np
import peft
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState
from models import Language, next_token, tokens
from ranks import on_ranks, rank
from reference import close
from safetensors.torch import load_model
from torch.nn import functional
from torch.utils.data import DataLoader, DistributedSampler, default_collate

import shardweave as sw
from shardweave.integrations.accelerate import Accelerator
from shardweave.integrations.model_losses import reduction_of, scored

from .training import llama, on, rows, same


def accelerator_of(layout, **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    if layout is None:
        return accelerate.Accelerator(**options)
    return Accelerator(**options, shardweave=layout)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def loop(layout, folder, rows, resume=None, streams=False):
    """Two epochs. The state is saved after the second batch of the first."""
    seedable = accelerate.DataLoaderConfiguration(use_seedable_sampler=True, data_seed=5)
    accelerator = accelerator_of(
        layout,
        gradient_accumulation_steps=2,
        dataloader_config=seedable,
        step_scheduler_with_optimizer=False,
    )
    size = 4 // accelerator.num_processes
    torch.manual_seed(0)
    model = Language()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    if streams:
        loader = DataLoader(Stream(tokens(rows)), size)
    else:
        loader = DataLoader(tokens(rows), size, shuffle=True)
    model, optimizer, scheduler, loader, held_out = accelerator.prepare(
        model, optimizer, scheduler, loader, DataLoader(tokens(rows - 12, seed=1), size)
    )
    if resume:
        accelerator.load_state(resume)
    norms = []
    for epoch in range(2):
        loader.set_epoch(epoch)
        skipped = 2 if resume and not epoch else 0
        batches = accelerate.skip_first_batches(loader, skipped) if skipped else loader
        for number, batch in enumerate(batches, start=skipped + 1):
            if layout is not None:  # Its only round is uneven, and must not weigh on this batch.
                with torch.no_grad():
                    model(next(iter(held_out)))
            with accelerator.accumulate(model):
                accelerator.backward(next_token(model, batch))
                if accelerator.sync_gradients:
                    norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.5))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if (epoch, number) == (0, 2):
                accelerator.save_state(folder / "state")
    with torch.no_grad():
        gathered = [
            (
                accelerator.gather_for_metrics({"logits": model(batch)})["logits"],
                accelerator.gather_for_metrics(batch[:, 0].tolist()),
            )
            for batch in held_out
        ]
    accelerator.save_model(model, folder / "model")
    opened = Language()
    load_model(opened, folder / "model/model.safetensors")
    weights = dict(accelerator.get_state_dict(model))
    close(dict(opened.state_dict()), weights, rtol=0, atol=0)
    return {"weights": weights, "gathered": gathered, "norm": norms[-1]}


@pytest.mark.parametrize(
    ("rows", "streams"), [(13, False), (15, True)], ids=["a filler", "a short batch of a stream"]
)
def test_a_loop_is_that_of_one_process(rows, streams, tmp_path):
    case = {"rows": rows, "streams": streams}
    expected = loop(None, tmp_path / "stock", **case)
    same(on(2, loop, layout={}, folder=tmp_path, **case), expected)


def language_model(kind):
    torch.manual_seed(0)
    if kind == "GPT-2":
        dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        sizes = {"vocab_size": 31, "n_embd": 16, "n_layer": 1, "n_head": 2}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **dropout))
    if kind == "unshifted":
        sizes = {"d_model": 16, "decoder_layers": 1, "decoder_ffn_dim": 8, "dropout": 0}
        return transformers.BartForCausalLM(transformers.BartConfig(vocab_size=31, **sizes))
    adapters = {
        "LoRA": peft.LoraConfig(r=2, task_type="CAUSAL_LM"),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    }
    return peft.get_peft_model(llama(), adapters[kind]) if kind in adapters else llama()


def loss_of(model, batch, kind):
    if kind != "own loss":
        return model(**batch).loss
    logits = model(batch["input_ids"]).logits.flatten(0, 1)
    return functional.cross_entropy(logits, batch["labels"].flatten(), torch.linspace(1, 3, 31))


def language_loop(layout, kind):
    """The rows score different numbers of tokens, and one rank's first batch scores none."""
    accelerator, model, data = accelerator_of(layout), language_model(kind), rows(9)
    data[2]["labels"][:] = data[3]["labels"][:] = -100
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    loader = DataLoader(data, 4 // accelerator.num_processes)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        with torch.no_grad():
            for inner in loader:  # It must leave the weights of the outer pass alone.
                model(**inner)
        accelerator.backward(loss_of(model, batch, kind))
        optimizer.step()
        optimizer.zero_grad()
    if layout is not None:
        with pytest.warns(sw.ShardweaveWarning, match="outputs.loss as it is"):
            accelerator.backward(model(**next(iter(loader))).loss.div_(2))
    return dict(accelerator.get_state_dict(model))


@pytest.mark.parametrize("kind", ["GPT-2", "unshifted", "LoRA", "prompt", "own loss"])
def test_a_loss_is_the_mean_over_all_ranks_tokens(kind):
    same(on(2, language_loop, layout={}, kind=kind), language_loop(None, kind))


@pytest.mark.parametrize("kind", ["GPT-2", "unshifted", "subclass"])
def test_labels_are_counted_as_the_model_counts_them(kind):
    """The Trainer needs the count before the step, and an evaluation has no graph to ask."""
    model, batch = language_model(kind), default_collate(rows(3))
    if kind == "subclass":
        model = type("Mine", (type(model),), {})(model.config)
    assert scored(batch, reduction_of(model)) == model(**batch).loss.grad_fn._saved_total_weight


def test_resuming(tmp_path):
    expected = loop(None, tmp_path / "stock", 13)
    straight, _ = on(2, loop, layout={}, folder=tmp_path, rows=13)
    again = {"folder": tmp_path, "rows": 13, "resume": tmp_path / "state"}
    same(on(2, loop, layout={}, **again), straight, rtol=0, atol=0)
    same(on(4, loop, layout={"replicate": 2}, **again), expected)
    same(on(2, loop, layout={}, **again | {"resume": tmp_path / "stock/state"}), expected)


@on_ranks(2)
def test_ranks_that_are_seeded_apart_share_one_order():
    sw.init(device="cpu")
    accelerator = accelerator_of({})
    torch.manual_seed(rank())
    loader = accelerator.prepare(DataLoader(torch.arange(11), 2, shuffle=True))
    seen = torch.cat([accelerator.gather_for_metrics(batch) for batch in loader])
    torch.manual_seed(0)
    assert torch.equal(seen, torch.cat(list(DataLoader(torch.arange(11), 4, shuffle=True))))


@on_ranks(2)
def test_refusals():
    sw.init(device="cpu")
    with pytest.raises(sw.ShardweaveError, match="pipeline needs a captured step"):
        accelerator_of({"pipeline": 2})
    accelerator = accelerator_of({})
    split = DataLoader(tokens(8), 2, sampler=DistributedSampler(tokens(8)))
    with pytest.raises(sw.ShardweaveError, match="no split by rank"):
        list(accelerator.prepare(split))
    with pytest.raises(sw.ShardweaveError, match="pad_across_processes"):
        accelerator.gather(torch.ones(1, 2 + rank()))
    with pytest.raises(sw.ShardweaveError, match="no split by rank"):
        list(accelerator.prepare(DataLoader(tokens(8)[rank() :: 2], 2)))
    with pytest.warns(sw.ShardweaveWarning, match="BatchNorm"):
        accelerator.prepare(torch.nn.BatchNorm1d(2))


class Noisy(torch.utils.data.Dataset):
    """No seed makes its rows repeat."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return index + np.random.default_rng().random()


@on_ranks(2)
def test_rows_are_gathered_once_after_the_loop_too():
    sw.init(device="cpu")
    accelerator = accelerator_of({})
    assert len(list(accelerator.prepare(DataLoader(Noisy(), 2)))) == 1
    loader = accelerator.prepare(DataLoader(torch.arange(9), 2))
    assert loader.total_batch_size == 4
    gathered = accelerator.gather_for_metrics(torch.cat(list(loader)))
    assert sorted(gathered.tolist()) == list(range(9))
    ready_made = accelerator.prepare(DataLoader(torch.arange(7).split(2), batch_size=None))
    assert [accelerator.deal().rows for _ in ready_made][-1] == (2, 1)


@on_ranks(2)
def test_an_uneven_evaluation_does_not_weigh_on_a_batch_of_the_users_own():
    sw.init(device="cpu")
    accelerator, model, batch = accelerator_of({}), Language(1), tokens(4)
    reference = copy.deepcopy(model)
    model, held_out = accelerator.prepare(model, DataLoader(tokens(3), 2))
    with torch.no_grad():
        list(map(model, held_out))
    accelerator.backward(next_token(model, batch.chunk(2)[rank()]))
    next_token(reference, batch).backward()
    close(model.embed.weight.grad.full_tensor(), reference.embed.weight.grad)


def ahead(loader):
    for batch, _ in itertools.pairwise(itertools.chain(loader, [None])):
        yield batch


@pytest.mark.parametrize(
    ("drawing", "message"),
    [
        ("list", "keeps batches for later"),
        ("cycle", "keeps batches for later"),
        ("ahead", "keeps batches for later"),
        ("zip", "Several data loaders"),
        ("own backward", r"in place of loss.backward\(\)"),
        ("own count", "count that the loop has just gathered"),
    ],
)
@on_ranks(2)
def test_an_uneven_round_whose_weight_is_in_doubt_is_not_passed_over(drawing, message):
    sw.init(device="cpu")
    accelerator, model = accelerator_of({}), Language(1)
    optimizer = torch.optim.SGD(model.parameters())
    model, optimizer, loader, longer = accelerator.prepare(
        model, optimizer, DataLoader(tokens(9), 2), DataLoader(tokens(16), 2)
    )
    ways = {
        "list": list,
        "cycle": itertools.cycle,
        "ahead": ahead,
        "zip": lambda first: (batch for batch, _ in zip(first, longer)),
    }
    with pytest.raises((sw.ShardweaveError, sw.ShardweaveWarning), match=message):
        for batch in itertools.islice(ways.get(drawing, iter)(loader), 4):
            if drawing == "own count":
                accelerator.gather(torch.tensor(len(batch)))
            backward = torch.Tensor.backward if drawing == "own backward" else accelerator.backward
            backward(next_token(model, batch))
            optimizer.step()


@on_ranks(2)
def test_resuming_within_a_shuffled_epoch_with_dropout_and_an_average(tmp_path):
    def run(resumes):
        accelerator, model = accelerator_of({}), Language(1, dropout=0.3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        loader = DataLoader(tokens(15), 2, shuffle=True)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        average = copy.deepcopy(model)
        accelerator.register_for_checkpointing(average)
        if resumes:
            accelerator.load_state(tmp_path)
            loader = accelerator.skip_first_batches(loader, 2)
        for number, batch in enumerate(loader, start=1):
            accelerator.backward(next_token(model, batch))
            optimizer.step()
            optimizer.zero_grad()
            if number == 2 and not resumes:
                accelerator.save_state(tmp_path)
        return sw.full_state_dict(model), sw.full_state_dict(average)

    sw.init(device="cpu")
    close(run(resumes=False), run(resumes=True), rtol=0, atol=0)
