"""Writes the losses, gradients and trained weights that the tests hold eagerpipe to.

Each case is a small model, trained in FP32 by Hugging Face transformers and torch.optim.AdamW.
Run it with torch, transformers, peft and safetensors installed; it rewrites the folders beside
it, or those that its arguments name.
"""

import copy
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from balancing import PADDING, Balancer
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

STEPS = 3
LEARNING_RATE = 1e-2
MASKED = -1


@dataclass(frozen=True)
class Case:
    name: str
    seed: int
    config: dict[str, Any]
    seq_length: int
    micro_batch_size: int
    micro_batches: int
    unmasked_per_sample: tuple[int, ...] = ()  # empty: no target is masked
    model_type: str = "llama"
    documents: tuple[tuple[int, ...], ...] = ()  # each sample's lengths; each document runs alone
    padding: tuple[int, ...] = ()  # tokens at each sample's end
    aux_loss_coeff: float = 0
    bias_update_rate: float = 0
    is_skewed: bool = False  # in block 0, all tokens choose expert 0, and none expert 1


SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 16,
    "num_attention_heads": 2,
    "vocab_size": 37,
}
GROUPED = SMALL | {"num_key_value_heads": 1, "intermediate_size": 24}
NO_DROPOUT = {
    "resid_pdrop": 0,
    "embd_pdrop": 0,
    "attn_pdrop": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
# Two tensor-parallel ranks divide it, and the window is shorter than any case's sequence.
SHARDED = SMALL | {
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 20,
    "pad_token_id": 5,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
WINDOWED = SHARDED | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = WINDOWED | {
    "head_dim": 8,
    "query_pre_attn_scalar": 40,
    "rope_local_base_freq": 20.0,
    "rope_theta": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
}
VISION = {
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
    "vision_use_head": False,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
PHI = SHARDED | {
    "hidden_size": 24,
    "partial_rotary_factor": 0.7,
    "rope_theta": 50.0,
    "rope_scaling": {"type": "longrope", "short_factor": [1.1, 1.5], "long_factor": [2.0, 7.0]},
}
PACKED = ((3, 1, 8), (12,), (5, 7), (1, 1, 9, 1))
EXPERTS = SHARDED | {"num_experts_per_tok": 2, "moe_intermediate_size": 6}
NARROW_EXPERTS = SHARDED | {"num_experts_per_tok": 2, "intermediate_size": 6}
GLM = EXPERTS | {
    "head_dim": 8,
    "attention_bias": True,
    "use_qk_norm": True,
    "n_routed_experts": 9,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 2.5,
}


def experts_case(
    name: str, seed: int, model_type: str, config: dict[str, Any], **more: Any
) -> Case:
    return Case(name, seed, config, 12, 2, 2, model_type=model_type, **more)


CASES = (
    Case(
        name="untied",
        seed=1,
        config={
            "num_hidden_layers": 3,
            "hidden_size": 32,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "intermediate_size": 56,
            "vocab_size": 101,
            # Wavelengths 6, 20, 63 and 199 against limits 8 and 32: kept, blended, scaled, scaled.
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 100.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 32,
            },
        },
        seq_length=16,
        micro_batch_size=2,
        micro_batches=4,
    ),
    Case(
        name="tied",
        seed=2,
        config={
            "num_hidden_layers": 2,
            "hidden_size": 24,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "head_dim": 16,
            "intermediate_size": 43,
            "vocab_size": 67,
            "tie_word_embeddings": True,
            "rms_norm_eps": 1e-3,
        },
        seq_length=13,
        micro_batch_size=1,
        micro_batches=5,
    ),
    Case(
        name="masked",
        seed=3,
        config={
            "num_hidden_layers": 2,
            "hidden_size": 16,
            "num_attention_heads": 2,
            "intermediate_size": 32,
            "vocab_size": 50,
        },
        seq_length=32,
        micro_batch_size=1,
        micro_batches=4,
        unmasked_per_sample=(1, 31, 0, 8),
    ),
    Case(
        "mistral",
        4,
        GROUPED | {"sliding_window": 12, "pad_token_id": 5},
        12,
        2,
        2,
        model_type="mistral",
    ),
    Case("qwen2", 5, GROUPED | {"tie_word_embeddings": True}, 12, 2, 2, model_type="qwen2"),
    Case(
        "qwen3", 6, GROUPED | {"head_dim": 24, "attention_bias": True}, 12, 2, 2, model_type="qwen3"
    ),
    Case("gpt2", 7, SMALL | NO_DROPOUT, 12, 2, 2, model_type="gpt2"),
    Case("packed", 8, GROUPED, 12, 2, 2, (7, 12, 4, 9), documents=PACKED),
    Case("packed-gpt2", 9, SMALL | NO_DROPOUT, 12, 2, 2, (7, 12, 4, 9), "gpt2", PACKED),
    Case("gemma3", 10, GEMMA, 12, 2, 2, model_type="gemma3_text"),
    Case(
        "gemma3-multimodal",
        22,
        {"text_config": GEMMA, "vision_config": VISION, "mm_tokens_per_image": 1},
        12,
        2,
        2,
        model_type="gemma3",
    ),
    Case("packed-gemma3", 12, GEMMA, 12, 2, 2, (7, 12, 4, 9), "gemma3_text", PACKED),
    Case(
        "phi3-long",
        13,
        PHI | {"original_max_position_embeddings": 11, "sliding_window": 5},
        12,
        2,
        2,
        model_type="phi3",
    ),
    Case(
        "phi3-short",
        14,
        PHI | {"original_max_position_embeddings": 12},
        12,
        2,
        2,
        model_type="phi3",
    ),
    Case("olmo2", 15, SHARDED | {"attention_bias": True}, 12, 2, 2, model_type="olmo2"),
    Case(
        "olmo3",
        16,
        WINDOWED | {"rope_theta": 30.0, "rope_scaling": YARN},
        12,
        2,
        2,
        model_type="olmo3",
    ),
    Case(
        "smollm3",
        17,
        SHARDED | {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5},
        12,
        2,
        2,
        model_type="smollm3",
    ),
    Case(
        "granite",
        18,
        SHARDED
        | {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_theta": 10.0,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.6,
            "attention_multiplier": 0.8,
            "logits_scaling": 0.7,
        },
        12,
        2,
        2,
        model_type="granite",
    ),
    Case(
        "qwen3-yarn",
        19,
        SHARDED
        | {
            "head_dim": 16,
            "use_sliding_window": True,
            "sliding_window": 5,
            "max_window_layers": 1,
            "rope_theta": 100.0,
            "rope_scaling": YARN | {"beta_fast": 4, "truncate": False},
        },
        12,
        2,
        2,
        model_type="qwen3",
    ),
    Case(
        "mlp-bias",
        20,
        SHARDED | {"mlp_bias": True, "rope_scaling": {"rope_type": "linear", "factor": 3.0}},
        12,
        2,
        2,
    ),
    # 2, 3 and 8 slices divide it; documents and the window cross them, and end on their edges.
    Case(
        "packed-long",
        23,
        GEMMA | {"sliding_window": 7},
        24,
        2,
        2,
        (20, 24, 4, 17),
        "gemma3_text",
        ((3, 1, 20), (24,), (12, 5, 7), (1, 1, 21, 1)),
    ),
    Case("mistral-window", 21, SHARDED | {"sliding_window": 5}, 12, 2, 2, model_type="mistral"),
    experts_case(
        "qwen3-moe",
        30,
        "qwen3_moe",
        EXPERTS
        | {
            "num_hidden_layers": 3,
            "mlp_only_layers": [1],
            "num_experts": 5,
            "norm_topk_prob": True,
        },
        aux_loss_coeff=0.3,
    ),
    experts_case("qwen3-moe-skewed", 31, "qwen3_moe", EXPERTS | {"num_experts": 4}, is_skewed=True),
    experts_case(
        "qwen2-moe",
        32,
        "qwen2_moe",
        EXPERTS
        | {
            "num_experts": 5,
            "shared_expert_intermediate_size": 10,
            "use_sliding_window": True,
            "sliding_window": 5,
        },
    ),
    experts_case(
        "mixtral", 33, "mixtral", NARROW_EXPERTS | {"num_local_experts": 4, "sliding_window": 5}
    ),
    experts_case(
        "packed-olmoe",
        34,
        "olmoe",
        NARROW_EXPERTS | {"num_experts": 6},
        documents=PACKED,
        padding=(3, 0, 7, 1),
        aux_loss_coeff=0.5,
    ),
    experts_case(
        "granite-moe",
        35,
        "granitemoe",
        NARROW_EXPERTS
        | {
            "num_local_experts": 4,
            "residual_multiplier": 0.6,
            "embedding_multiplier": 3.0,
            "tie_word_embeddings": True,
        },
    ),
    experts_case(
        "glm4-moe",
        36,
        "glm4_moe",
        GLM,
        padding=(0, 2, 0, 5),
        aux_loss_coeff=0.3,
        bias_update_rate=0.05,
    ),
)

# The cases that PEFT also trains by LoRA, with the keys of their LoraConfig.
LORA: dict[str, dict[str, Any]] = {
    "untied": {},
    "tied": {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": 1, "use_rslora": True},
    "gpt2": {"fan_in_fan_out": True},
    "packed": {"target_modules": ["k_proj", "up_proj", "o_proj"], "r": 1},
    "gemma3-multimodal": {"target_modules": r".*language_model.*_proj"},
    "phi3-short": {},
    "olmo2": {},
    "granite": {"r": 8},
    "mixtral": {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]},
    "qwen2-moe": {
        "target_modules": ["v_proj", *(f"shared_expert.{x}_proj" for x in ("gate", "up", "down"))]
    },
}


def make_model(case: Case) -> PreTrainedModel:
    """Large weights, and norm weights other than 1, so that a wrong formula shows."""
    keys = copy.deepcopy(case.config)
    keys.get("text_config", keys).update(
        max_position_embeddings=16 if case.model_type == "gpt2" else 256, initializer_range=0.2
    )
    config = AutoConfig.for_model(
        case.model_type, **keys, attn_implementation="eager", experts_implementation="eager"
    )
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            middle = 0 if name.endswith("bias") or "gemma" in case.model_type else 1
            torch.nn.init.uniform_(weight, middle - 0.5, middle + 0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.uniform_(-0.1, 0.1)
    if "num_experts_per_tok" in keys:  # the padding token's row of zeros would tie all experts
        model.get_input_embeddings().weight.data.normal_(std=0.2)
    if case.is_skewed:
        model.get_input_embeddings().weight.data[:, 0] = 2.5
        for block in model.model.layers:
            block.mlp.gate.weight.data[:2, 0] = torch.tensor([1.0, -1.0])
    return model


def text_parameters(model: PreTrainedModel) -> dict[str, Tensor]:
    """Those that have a gradient, under the names of the text model alone."""
    return {
        name.removeprefix("base_model.model.")
        .replace("model.language_model.", "model.")
        .replace(".default.", "."): weight
        for name, weight in model.named_parameters()
        if weight.grad is not None
    }


def as_stored(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers fuses a layer's experts in memory, and saves them under their older names."""
    is_fused = any(tensor.dim() == 3 for tensor in tensors.values())
    return revert_weight_conversion(model, tensors) if is_fused else tensors


def make_samples(case: Case) -> tuple[Tensor, Tensor]:
    """Inputs and targets, [step][sample][position]: consecutive windows of one token stream."""
    shape = (STEPS, case.micro_batches * case.micro_batch_size, case.seq_length)
    vocabulary = case.config.get("text_config", case.config)["vocab_size"]
    stream = torch.randint(vocabulary, (torch.Size(shape).numel() + 1,))
    inputs, targets = stream[:-1].view(shape), stream[1:].clone().view(shape)
    for step_targets in targets:
        for sample, unmasked in enumerate(case.unmasked_per_sample):
            step_targets[sample, torch.randperm(case.seq_length)[unmasked:]] = MASKED
        for sample, padding in enumerate(case.padding):
            step_targets[sample, case.seq_length - padding :] = PADDING
    return inputs, targets


def compute_logits(case: Case, model: PreTrainedModel, inputs: Tensor) -> Tensor:
    if not case.documents:
        return model(inputs, use_cache=False).logits
    documents = inputs.flatten().split([length for sample in case.documents for length in sample])
    return torch.cat([model(ids[None], use_cache=False).logits for ids in documents], dim=1)


def make_optimizer(model: PreTrainedModel) -> torch.optim.AdamW:
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=LEARNING_RATE, betas=(0.9, 0.95), eps=1e-8)


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    save_file(
        {name: t.detach().clone() for name, t in tensors.items()}, path, metadata={"format": "pt"}
    )


def train(
    case: Case, model: PreTrainedModel, inputs: Tensor, targets: Tensor, folder: Path
) -> dict[str, Any]:
    optimizer = make_optimizer(model)
    balancer = Balancer(model, case.micro_batches)
    losses, grad_norms, aux_losses, loads = [], [], [], []
    for step in range(STEPS):
        optimizer.zero_grad()
        logits = compute_logits(case, model, inputs[step])
        loss = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), targets[step].flatten().clamp(min=MASKED), ignore_index=MASKED
        )
        aux_loss, counts = balancer.measure(targets[step])
        (loss + case.aux_loss_coeff * aux_loss).backward()
        if step == 0:
            gradients = {name: p.grad for name, p in text_parameters(model).items()}
            save_tensors(as_stored(model, gradients), folder / "gradients.safetensors")
        losses.append(loss.item())
        aux_losses.append(case.aux_loss_coeff * aux_loss.item())
        loads.append([layer.tolist() for layer in counts])
        grad_norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        balancer.update_biases(counts, case.bias_update_rate)
    biases = {name: b for name, b in model.named_buffers() if name.endswith("correction_bias")}
    save_tensors(as_stored(model, text_parameters(model) | biases), folder / "trained.safetensors")
    results = {"loss": losses, "grad_norm": grad_norms}
    if not loads[0]:
        return results
    return results | {
        "aux_loss_coeff": case.aux_loss_coeff,
        "bias_update_rate": case.bias_update_rate,
        "aux_loss": aux_losses,
        "expert_load": loads,
    }


def write_lora(
    case: Case, base: PreTrainedModel, inputs: Tensor, targets: Tensor, folder: Path
) -> None:
    """Neither matrix starts at zero, so that both have a gradient."""
    keys = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | LORA[case.name]
    model = get_peft_model(base, LoraConfig(**keys, init_lora_weights=False))
    model.save_pretrained(folder)
    (folder / "README.md").unlink()
    expected = train(case, model, inputs, targets, folder)
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def write_case(case: Case, folder: Path) -> None:
    torch.manual_seed(case.seed)
    model = make_model(case)
    model.save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    inputs, targets = make_samples(case)
    if case.name in LORA:
        write_lora(case, copy.deepcopy(model), inputs, targets, folder / "lora")
    expected = {
        "seq_length": case.seq_length,
        "micro_batch_size": case.micro_batch_size,
        "micro_batches": case.micro_batches,
        "lr": LEARNING_RATE,
        "inputs": inputs.tolist(),
        "targets": targets.tolist(),
        **train(case, model, inputs, targets, folder),
    }
    if case.documents:
        expected["positions"] = [[i for n in sample for i in range(n)] for sample in case.documents]
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def main() -> None:
    torch.set_num_threads(1)  # sums in one order on every run
    for case in CASES:
        if len(sys.argv) == 1 or case.name in sys.argv:
            write_case(case, Path(__file__).parent / case.name)


if __name__ == "__main__":
    main()
