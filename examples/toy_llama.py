"""A tiny Llama, and a tokenizer for the numbers of `toy`, so that the examples need no download."""

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

WORDS = [*map(str, range(64)), "end"]


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=2, **sizes))


def tokenizer():
    splitter = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}))
    splitter.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=splitter, eos_token="end")
