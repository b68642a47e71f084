"""Writes monitor.csv: PyTorch's statistics of the tensors that --monitor reports.

It repeats runs of make_reference.py from their saved weights, with hooks, and needs the same
packages. Activations, gradients and weights are those of step 1, and Adam's state that of step 2.
It also writes features.csv: msprobe's L2 features in step 1, with exact spectral norms.
"""

import csv
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from balancing import Balancer
from make_reference import make_optimizer
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

CASES = ("untied", "gpt2", "qwen3", "gemma3", "olmo3")
FEATURE_CASES = ("gpt2", "packed-gemma3", "granite-moe", "glm4-moe", "qwen2-moe")
ZERO_BELOW = 1e-3
HEADER = ("kind", "name", "step", "micro_step", "shape", "min", "max", "norm", "mean", "zeros")

# A layer's name and its norms before and after, then our name and theirs for its first matmuls, and
# for its last.
ATTENTION = ("qkv", "self_attn.q_proj self_attn.k_proj self_attn.v_proj", "out", "self_attn.o_proj")
MLP = ("gate_up", "mlp.gate_proj mlp.up_proj", "down", "mlp.down_proj")
LLAMA_BLOCK = (
    ("attention", "input_layernorm", "", *ATTENTION),
    ("mlp", "post_attention_layernorm", "", *MLP),
)
BLOCKS = {
    "gpt2": (
        ("attention", "ln_1", "", "qkv", "attn.c_attn", "out", "attn.c_proj"),
        ("mlp", "ln_2", "", "up", "mlp.c_fc", "down", "mlp.c_proj"),
    ),
    "gemma3_text": (
        ("attention", "input_layernorm", "post_attention_layernorm", *ATTENTION),
        ("mlp", "pre_feedforward_layernorm", "post_feedforward_layernorm", *MLP),
    ),
    "olmo3": (
        ("attention", "", "post_attention_layernorm", *ATTENTION),
        ("mlp", "", "post_feedforward_layernorm", *MLP),
    ),
}

Seen = dict[str, tuple[Tensor, Tensor]]  # each module's input and output
Row = list[object]


def hook_modules(model: PreTrainedModel) -> Seen:
    seen: Seen = {}
    for name, module in model.named_modules():
        if name.endswith(("norm", "proj", "ln_1", "ln_2", "ln_f", "c_attn", "c_fc", "lm_head")):

            def keep(_: object, inputs: tuple[Tensor], output: Tensor, name: str = name) -> None:
                seen[name] = inputs[0], output
                inputs[0].retain_grad()
                output.retain_grad()

            module.register_forward_hook(keep)
    return seen


def activations(model: PreTrainedModel, seen: Seen) -> Iterator[tuple[str, list[Tensor]]]:
    """By eagerpipe's names. Several tensors stand side by side."""
    is_gpt2 = model.config.model_type == "gpt2"
    layers = BLOCKS.get(model.config.model_type, LLAMA_BLOCK)
    previous = "embedding"
    for block in range(model.config.num_hidden_layers):
        prefix = f"transformer.h.{block}." if is_gpt2 else f"model.layers.{block}."
        for layer, norm, post_norm, first, firsts, last, hf_last in layers:
            name = f"blocks.{block}.{layer}"
            residual, normed = seen[prefix + (norm or firsts.split()[0])]
            yield from ((f"{previous}.output", [residual]), (f"{name}.input", [residual]))
            if norm:
                yield f"{name}.norm.output", [normed]
            yield f"{name}.{first}.output", [seen[prefix + part][1] for part in firsts.split()]
            yield f"{name}.{last}.input", [seen[prefix + hf_last][0]]
            if post_norm:
                yield f"{name}.{last}.output", [seen[prefix + post_norm][0]]
            previous = name
    residual, normed = seen["transformer.ln_f" if is_gpt2 else "model.norm"]
    yield from ((f"{previous}.output", [residual]), ("head.input", [residual]))
    yield from (("head.norm.output", [normed]), ("head.out.output", [seen["lm_head"][1]]))


def row(kind: str, name: str, step: int, tensor: Tensor, micro_step: int | None = None) -> Row:
    """NaNs are left out: they are ratios of 0 to 0."""
    x = tensor.detach().double()[~tensor.isnan()]
    values = x.min(), x.max(), x.norm(), x.mean(), (x.abs() < ZERO_BELOW).double().mean()
    cells = [kind, name, step, micro_step, list(tensor.shape), *(f"{v:.6g}" for v in values)]
    if kind in ("update", "ratio"):
        cells.append(torch.histc(x.clamp(-1, 1), bins=30, min=-1, max=1).long().tolist())
    return cells


def backward_rows(
    model: PreTrainedModel, seen: Seen, inputs: Tensor, targets: Tensor, size: int
) -> Iterator[Row]:
    """Runs a step's micro-batches. A tied weight's two gradients are told apart."""
    of_head = torch.zeros_like(model.lm_head.weight)
    for micro, (x, y) in enumerate(zip(inputs.split(size), targets.split(size), strict=True)):
        logits = model(x, use_cache=False).logits.flatten(0, 1)
        loss = torch.nn.functional.cross_entropy(logits, y.flatten(), reduction="sum")
        (loss / targets.numel()).backward()
        for name, parts in activations(model, seen):
            yield row("actv", name, 1, torch.cat(parts, -1), micro)
            yield row("actv_grad", name, 1, torch.cat([part.grad for part in parts], -1), micro)
        gradients = {name: p.grad for name, p in model.named_parameters()}
        if "lm_head.weight" not in gradients:
            normed, output = seen["lm_head"]
            of_head += output.grad.flatten(0, 1).T @ normed.detach().flatten(0, 1)
            embedding = next(iter(gradients))
            gradients |= {"lm_head.weight": of_head, embedding: gradients[embedding] - of_head}
        for name, gradient in gradients.items():
            yield row("grad_unreduced", name, 1, gradient, micro)


def adam_rows(name: str, state: dict[str, Tensor]) -> Iterator[Row]:
    momentum, variance = state["exp_avg"], state["exp_avg_sq"]
    mean, root = momentum / (1 - 0.9**2), (variance / (1 - 0.95**2)).sqrt()
    yield from (row("exp_avg", name, 2, momentum), row("exp_avg_sq", name, 2, variance))
    yield from (row("update", name, 2, mean / (root + 1e-8)), row("ratio", name, 2, mean / root))


def case_rows(folder: Path) -> Iterator[Row]:
    run = json.loads((folder / "expected.json").read_text())
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    seen, optimizer = hook_modules(model), make_optimizer(model)
    parameters = dict(model.named_parameters())
    for step in (1, 2):
        optimizer.zero_grad()
        inputs, targets = (torch.tensor(run[key][step - 1]) for key in ("inputs", "targets"))
        rows = list(backward_rows(model, seen, inputs, targets, run["micro_batch_size"]))
        yield from rows if step == 1 else ()
        for name, p in parameters.items():
            if step == 1:
                yield from (row("param_origin", name, 1, p), row("grad_reduced", name, 1, p.grad))
            else:
                signs = p.grad.sign() * optimizer.state[p]["exp_avg"].sign()
                yield row("mg_direction", name, 2, (signs + 1) / 2)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    for name, p in parameters.items():
        yield row("param_updated", name, 2, p)
        yield from adam_rows(name, optimizer.state[p])


def feature(kind: str, name: str, micro: int | None, shape: list[int], **values: Tensor) -> Row:
    numbers = {key: float(f"{value:.6g}") for key, value in values.items()}
    return [kind, name, micro, shape, json.dumps(numbers)]


def entropies(probabilities: Tensor) -> Tensor:
    return torch.special.entr(probabilities.double()).sum(-1)


def weight_features(folder: Path, is_tied: bool) -> Iterator[Row]:
    stored = load_file(folder / "model.safetensors")
    if is_tied:
        (embedding,) = (name for name in stored if "embed_tokens" in name or "wte" in name)
        stored["lm_head.weight"] = stored[embedding]
    matrices = {name: w for name, w in stored.items() if w.dim() == 2}
    for name, stack in stored.items():
        if stack.dim() == 3:
            matrices |= {f"{name}.{expert}": w for expert, w in enumerate(stack)}
    for name, w in matrices.items():
        norm, shape = torch.linalg.matrix_norm(w.double(), ord=2), list(w.shape)
        yield feature("linear_hook", name, None, shape, sr=w.norm() / norm, kernel_norm=norm)
        if name.endswith((".gate.weight", ".router.layer.weight")):
            cosines = torch.cosine_similarity(w[:, None].double(), w[None].double(), dim=-1)
            mean = cosines[~torch.eye(len(w), dtype=torch.bool)].mean()
            yield feature(
                "moe_router_weight_hook", name, None, shape, router_weight_similarity=mean
            )


@torch.no_grad()
def feature_rows(folder: Path) -> Iterator[Row]:
    run = json.loads((folder / "expected.json").read_text())
    model = AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager"
    )
    yield from weight_features(folder, model.config.tie_word_embeddings)
    size, seq = run["micro_batch_size"], run["seq_length"]
    routers = Balancer(model, run["micro_batches"]).outputs
    blocks = {m: name.split(".")[2] for name, m in model.named_modules() if m in routers}
    for micro, batch in enumerate(torch.tensor(run["inputs"][0]).split(size)):
        positions = run["positions"][micro * size] if "positions" in run else range(seq)
        starts = [at for at, position in enumerate(positions) if at > 0 and position == 0]
        documents = [
            model(ids[None], use_cache=False, output_attentions=True).attentions
            for ids in batch[0].tensor_split(starts)
        ]
        for block, parts in enumerate(zip(*documents, strict=True)):
            p = torch.block_diag(*(part[0, 0] for part in parts))
            values = {"entropy": entropies(p).mean(), "softmax_max": p.amax(-1).mean()}
            yield feature(
                "attention_hook", f"blocks.{block}.attention", micro, [seq, seq], **values
            )
        model(batch, use_cache=False)
        for router, outputs in routers.items():
            logits = outputs[-1][0]
            name, shape = (
                f"blocks.{blocks[router]}.moe.router.output",
                [size, seq, logits.shape[-1]],
            )
            mean = entropies(logits.softmax(-1)).mean()
            yield feature(
                "moe_router_logit_hook", name, micro, shape, per_token_expert_entropy=mean
            )


def write_table(path: Path, header: tuple[str, ...], rows: Iterator[Row]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([header, *rows])


def main() -> None:
    torch.set_num_threads(1)
    for case in CASES:
        folder = Path(__file__).parent / case
        write_table(folder / "monitor.csv", (*HEADER, "bins"), case_rows(folder))
    for case in FEATURE_CASES:
        folder = Path(__file__).parent / case
        header = ("kind", "name", "micro_step", "shape", "values")
        write_table(folder / "features.csv", header, feature_rows(folder))


if __name__ == "__main__":
    main()
