"""Weights that real vLLM can serve on a CPU, made once and kept in the user's cache."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from safetensors.numpy import save_file

from sandbox.cache import SMALL, cache_folder
from sandbox.downloads import download, explained, one_fetch_at_a_time

Weights = Literal["tiny-gemma4", "smollm2"]


@dataclass(frozen=True)
class WeightFacts:
    description: str
    longest_context: int
    kv_bytes_per_token: int  # In float32, over the layers that attend to the whole context.


WEIGHTS: dict[Weights, WeightFacts] = {
    "tiny-gemma4": WeightFacts("a two-layer Gemma 4 with random weights", 262144, 512),
    "smollm2": WeightFacts(SMALL.name, 8192, 46080),
}

TENSORS = "model.safetensors"
_TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "generation_config.json"]
# vLLM's gemma4 parsers look for these. They take the places of tokens that no chat uses.
_GEMMA_TOKENS = {
    "<repo_name>": "<|channel>",
    "<reponame>": "<channel|>",
    "<file_sep>": "<|tool_call>",
    "<filename>": "<tool_call|>",
    "<gh_stars>": '<|"|>',
    "<issue_start>": "<|turn>",
    "<issue_comment>": "<|tool_response>",
}
_WORDS, _HIDDEN, _HEAD, _MLP = 49152, 128, 64, 256
_LAYERS = ["sliding_attention", "full_attention"]
_TINY_GEMMA = {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "vocab_size": _WORDS,
    "hidden_size": _HIDDEN,
    "intermediate_size": _MLP,
    "num_hidden_layers": len(_LAYERS),
    "layer_types": _LAYERS,
    "num_attention_heads": _HIDDEN // _HEAD,
    "num_key_value_heads": 1,
    "head_dim": _HEAD,
    "global_head_dim": _HEAD,
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": WEIGHTS["tiny-gemma4"].longest_context,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}


def weights_folder(weights: Weights) -> Path:
    """The folder appears by a rename, so if it exists it is whole."""
    return cache_folder() / "vllm-weights" / weights


def fetch_weights(weights: Weights) -> Path:
    target = weights_folder(weights)
    unfinished = target.with_name("unfinished")
    if target.exists():
        return target
    with one_fetch_at_a_time(), explained(f"The weights of {weights} could not be made"):
        shutil.rmtree(unfinished, ignore_errors=True)
        try:
            if not target.exists():
                _make(weights, unfinished)
                unfinished.rename(target)
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
    return target


def copy_cut_short(weights: Weights, folder: Path) -> None:
    """As an interrupted download leaves them."""
    for path in weights_folder(weights).glob("*.json"):
        (folder / path.name).symlink_to(path)
    with (weights_folder(weights) / TENSORS).open("rb") as whole:
        (folder / TENSORS).write_bytes(whole.read(2**18))


def _make(weights: Weights, folder: Path) -> None:
    for name in _TOKENIZER:
        path = download(SMALL, name, folder)
        text = path.read_text(encoding="utf-8")
        for unused, needed in _GEMMA_TOKENS.items():
            text = text.replace(json.dumps(unused), json.dumps(needed))
        path.write_text(text, encoding="utf-8")
    if weights == "smollm2":
        download(SMALL, "config.json", folder)
        download(SMALL, TENSORS, folder)
    else:
        (folder / "config.json").write_text(json.dumps(_TINY_GEMMA, indent=2))
        save_file(_random_gemma(), folder / TENSORS, metadata={"format": "pt"})


def _random_gemma() -> dict[str, np.ndarray]:
    """Gemma 4's architecture with two layers, which knows nothing."""
    layer = {
        "input_layernorm.weight": (_HIDDEN,),
        "self_attn.q_proj.weight": (_HIDDEN, _HIDDEN),
        "self_attn.k_proj.weight": (_HEAD, _HIDDEN),
        "self_attn.v_proj.weight": (_HEAD, _HIDDEN),
        "self_attn.o_proj.weight": (_HIDDEN, _HIDDEN),
        "self_attn.q_norm.weight": (_HEAD,),
        "self_attn.k_norm.weight": (_HEAD,),
        "post_attention_layernorm.weight": (_HIDDEN,),
        "pre_feedforward_layernorm.weight": (_HIDDEN,),
        "mlp.gate_proj.weight": (_MLP, _HIDDEN),
        "mlp.up_proj.weight": (_MLP, _HIDDEN),
        "mlp.down_proj.weight": (_HIDDEN, _MLP),
        "post_feedforward_layernorm.weight": (_HIDDEN,),
        "layer_scalar": (1,),
    }
    shapes = {"embed_tokens.weight": (_WORDS, _HIDDEN), "norm.weight": (_HIDDEN,)}
    for index in range(len(_LAYERS)):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(0)
    return {
        f"model.{name}": (
            np.ones(shape) if len(shape) == 1 else random.normal(0, 0.02, shape)
        ).astype(np.float32)
        for name, shape in shapes.items()
    }
