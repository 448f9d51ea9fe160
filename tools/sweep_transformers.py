"""Compares every causal architecture of transformers, patched and not, at a tiny size.

`python -m tools.sweep_transformers [model types]` prints a line for each and then the counts. It
fails if any is wrong. It takes a few minutes on one core.
"""

import argparse
import copy
import inspect
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import thinops

LENGTH, VOCABULARY, MOST_PARAMETERS = 20, 128, 30_000_000
_SIZES = {
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers",
    1: "n_group topk_group n_groups mamba_n_groups mamba_ngroups first_k_dense_replace "
    "n_shared_experts",
    2: "swa_num_key_value_heads index_num_heads num_experts_per_token "
    "num_experts_per_tok "
    "moe_topk moe_k top_k_experts num_key_value_heads linear_num_key_heads "
    "index_n_heads o_groups zero_expert_num num_query_groups",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads linear_num_heads swa_num_attention_heads",
    6: "sliding_window attention_chunk_size window_size attention_window_size sliding_window_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size "
    "mamba_chunk_size chunk_size mamba_n_heads mamba_num_heads n_mamba_heads index_topk",
    16: "head_dim v_head_dim qk_head_dim global_head_dim d_kv kv_channels linear_key_head_dim "
    "linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim index_head_dim swa_head_dim "
    "hidden_size_per_layer_input",
    32: "intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim n_inner "
    "shared_intermediate_size intermediate_size_mlp encoder_ffn_dim decoder_ffn_dim "
    "ffn_hidden_size "
    "expert_ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size dff d_ff "
    "kv_lora_rank q_lora_rank o_lora_rank prefix_dense_intermediate_size",
    64: "hidden_size n_embd d_model embed_dim emb_dim hidden_size_global adapter_in_dim "
    "adapter_out_dim adapter_input_size embedding_size word_embed_proj_dim lru_width",
    VOCABULARY: "vocab_size vocab_size_per_layer_input mamba_d_ssm",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
DEPTHS = [
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
    "depth",
]
NOISE = ("dropout", "pdrop", "layerdrop", "jitter", "drop_path")
_HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
_PERIODS = {"attn_layer_period": 2, "attn_layer_offset": 1}
EXTRA: dict[str, dict[str, Any]] = {  # where the defaults build nothing, or no attention layer
    "cohere_compass_text": {
        "rope_parameters": dict.fromkeys(("full_attention", "sliding_attention"), _ROTARY)
    },
    "bailing_hybrid": {"n_group": 1},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 50},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 32},
    },
    "dory": {
        "num_hidden_layers": 3,
        "n_input_layers": 1,
        "n_recurrent_layers": 1,
        "n_output_layers": 1,
        "layer_types": None,
    },
    "granitemoehybrid": _HYBRID,
    "jamba": _PERIODS,
    "lfm2": _HYBRID | {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": _HYBRID | {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "qwen4_exp_text": _HYBRID
    | {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"num_hidden_layers": 3},
    "xmod": {"default_language": "en_XX"},
    "zamba": _PERIODS | {"num_hidden_layers": 7, "layers_block_type": None, "n_mamba_heads": 2},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(config: Any, skipped: tuple[str, ...]) -> dict[str, Any]:
    """Arguments for a small config that keeps each kind of layer."""
    values = config.to_dict()
    small: dict[str, Any] = {name: SIZES[name] for name in values.keys() & SIZES.keys()}
    small |= {n: 0.0 for n, x in values.items() if type(x) is float and any(s in n for s in NOISE)}
    small |= {n: 1 for n in ("bos_token_id", "eos_token_id") if values.get(n) is not None}
    small |= {
        n: x for n, x in {"is_decoder": True, "initializer_range": 0.1}.items() if n in values
    }
    if "kv_lora_rank" in values and "num_key_value_heads" in values:
        small |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in values else {})
    depths = [name for name in DEPTHS if type(values.get(name)) is int]
    depth = values[depths[0]] if depths else None
    lists = {n: x for n, x in values.items() if isinstance(x, list) and len(x) == depth}
    kinds = [[str(x[i]) for x in lists.values()] for i in range(depth or 0)]
    kept = sorted({0, len(kinds) - 1, *sorted({kinds.index(kind) for kind in kinds})[:4]})
    small |= {name: len(kept) for name in depths}
    for name, x in lists.items():
        small[name] = [small.get(name, x[i]) for i in kept]
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            small[name] = type(part)(**shrunk(part, skipped) | EXTRA.get(part.model_type, {}))
    return {name: x for name, x in small.items() if not any(s in name for s in skipped)}


def build(kind: str, tokens: Tensor) -> Any:
    """Not every architecture takes every small size, so this leaves some out until one trains."""
    errors, config = [], transformers.CONFIG_MAPPING[kind]
    for skipped in ((), ("head_dim",), ("key_value_heads", "head_dim"), ("_types", "_type")):
        try:
            small = config(**shrunk(config(), skipped) | EXTRA.get(kind, {}))
            with torch.device("meta"):
                if create(small, "eager").num_parameters() > MOST_PARAMETERS:
                    raise MemoryError("too large")
            train(create(small, "eager"), tokens)
            return small
        except Exception as error:
            errors.append(error)
    raise errors[0]


def create(config: Any, attention: str) -> Any:
    torch.manual_seed(0)
    options = {"attn_implementation": attention, "dtype": torch.float32}
    return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), **options)


def train(model: Any, tokens: Tensor, **inputs: Any) -> Any:
    torch.manual_seed(0)
    model.train().zero_grad()
    loss = model(input_ids=tokens, **{"labels": tokens, "use_cache": False} | inputs).loss
    loss.backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    return loss.detach(), torch.cat(gradients)


@torch.no_grad()
def padded(model: Any, tokens: Tensor) -> Any:
    mask = torch.ones_like(tokens)
    mask[0, :3] = mask[1, -4:] = 0
    return (model.eval()(input_ids=tokens, attention_mask=mask, use_cache=False).logits[mask > 0],)


def generate(model: Any, tokens: Tensor) -> Any:
    options = {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    mask = torch.ones_like(tokens)
    return model.eval().generate(tokens, attention_mask=mask, max_new_tokens=3, **options).logits


@torch.no_grad()
def packed(model: Any, tokens: Tensor) -> Any:
    """The second document's logits, which a patched model gets from a row of two."""
    positions = torch.cat([torch.arange(7), torch.arange(LENGTH - 7)]).expand_as(tokens)
    start = 0 if model.config._attn_implementation == "thinops" else 7
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return ()
    inputs: Any = {"input_ids": tokens[:, start:], "position_ids": positions[:, start:]}
    inputs |= {"attention_mask": torch.ones_like(tokens[:, start:]), "use_cache": False}
    logits = model.eval()(**inputs).logits
    return (logits[:, 7 - start :],)


class Calls(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(op.name())
        return op(*args, **(kwargs or {}))


def agree(ours: Any, theirs: Any) -> bool:
    return all((a - b).norm() <= 2e-4 * b.norm() for a, b in zip(ours, theirs, strict=True))


def uses_the_interface(kind: str) -> bool:
    """Itself, or through the AutoModel that it is built on."""
    folder = Path(inspect.getfile(transformers.CONFIG_MAPPING[kind])).parent
    source = "".join(file.read_text() for file in folder.glob("modeling_*.py"))
    return "ALL_ATTENTION_FUNCTIONS" in source or "AutoModel.from_config" in source


def judge(kind: str) -> tuple[str, list[str]]:
    """The verdict, and remarks."""
    torch.manual_seed(0)
    tokens = torch.randint(5, VOCABULARY - 8, (2, LENGTH))
    try:
        config = build(kind, tokens)
    except Exception as error:
        return "not built", [repr(error)[:150]]
    try:
        plain = create(config, "eager")
        patched = thinops.compat.patch_transformers(create(config, "eager"))
        loaded = create(config, "thinops")
        with Calls() as calls:
            patched.train()(input_ids=tokens, labels=tokens, use_cache=False)
    except NotImplementedError as error:
        return "refused", [str(error)]
    except Exception as error:
        return "wrong", [repr(error)[:150]]
    if "thinops::attention" not in calls.names:
        return "not built", ["no layer ran our attention"]
    verdict = "accepted"
    fused = any(name.startswith("thinops::linear_cross_entropy") for name in calls.names)
    remarks = [] if fused else ["forms the logits"]
    for check, ours in (
        (train, patched),
        (padded, patched),
        (generate, patched),
        (packed, patched),
        (padded, loaded),
    ):
        try:
            expected = check(plain, tokens)
        except Exception:
            remarks.append(f"{check.__name__} fails unpatched")
            continue
        try:
            results = check(ours, tokens)
            if agree(results, expected):
                continue
            # They differ on rows that see no key, and where a model leaves causality to SDPA.
            if agree(results, check(create(config, "sdpa"), tokens)):
                remarks.append("agrees with SDPA, where that differs from eager attention")
            else:
                verdict = "wrong"
                remarks.append(f"{check.__name__} differs")
        except NotImplementedError:
            remarks.append(f"{check.__name__} is refused")
        except Exception as error:
            verdict = "wrong"
            remarks.append(f"{check.__name__} raises {error!r:.150}")
    return verdict, remarks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="model types, such as llama; all by default")
    kinds = parser.parse_args().kinds or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    groups = defaultdict(list)
    for kind in kinds:
        verdict, remarks = judge(kind)
        if verdict in ("refused", "not built") and not uses_the_interface(kind):
            verdict, remarks = "without the attention interface", []
        print(f"{kind:28} {verdict:10} {'; '.join(remarks)}", flush=True)
        for group in (verdict, *(dict.fromkeys(remarks) if verdict == "accepted" else ())):
            groups[group].append(kind)
    print(f"\ntransformers {transformers.__version__}, {len(kinds)} architectures")
    for group, names in groups.items():
        print(f"{group}: {len(names)}", "" if group == "accepted" else f"({', '.join(names)})")
    sys.exit("wrong" in groups)


if __name__ == "__main__":
    main()
