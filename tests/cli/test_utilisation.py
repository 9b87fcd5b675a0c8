"""Model FLOPs, beside those that torch counts in a real step."""

import pytest
import torch
from pretrained import gpt2, llama, mixtral
from torch.utils.flop_counter import FlopCounterMode

from shardweave.cli import language
from shardweave.cli.utilisation import work_of
from shardweave.devices.peaks import peak_tflops

EAGER = {"attn_implementation": "eager"}


def with_lora():
    model = language.with_adapters(llama(**EAGER), None, 2)
    model.enable_input_require_grads()  # As every layer but the first has it.
    return model


def eager_gpt2():
    model = gpt2()
    model.set_attn_implementation("eager")
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda: llama(num_key_value_heads=1, head_dim=4, tie_word_embeddings=True, **EAGER),
        lambda: mixtral(experts_implementation="eager", **EAGER),
        eager_gpt2,
        with_lora,
    ],
    ids=["llama", "mixtral", "gpt2", "lora"],
)
def test_the_count_is_that_of_the_products_in_a_step(build):
    model, lengths = build(), [3, 8]
    with FlopCounterMode(display=False) as counter:
        for length in lengths:
            model(torch.arange(length)[None]).logits.sum().backward()
    # The rest is the product that makes the rotary angles.
    assert work_of(model).flops(lengths) == pytest.approx(counter.get_total_flops(), rel=1e-3)


@pytest.mark.parametrize(
    ("device", "bf16", "tf32", "expected"),
    [
        ("NVIDIA H100 80GB HBM3 (132 SMs)", True, True, 989),
        ("NVIDIA H100 PCIe (114 SMs)", True, False, 756),
        ("NVIDIA A100-SXM4-40GB (108 SMs)", False, True, 156),
        ("NVIDIA A100-SXM4-40GB (108 SMs)", False, False, 19.5),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb (14 SMs)", True, True, None),
        ("NVIDIA RTX A1000 (18 SMs)", True, True, None),
    ],
)
def test_a_peak_is_known_only_for_a_whole_listed_gpu(device, bf16, tf32, expected):
    assert peak_tflops(device, bf16, tf32) == expected


def test_layers_may_differ_in_their_sizes():
    model = llama(num_hidden_layers=2)
    model.config.per_layer_config = {1: {"head_dim": 24}}
    assert work_of(model).per_pair == 12 * 2 * (8 + 24)
