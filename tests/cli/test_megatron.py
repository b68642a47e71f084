"""Command lines of Megatron-LM, pasted in."""

import json
import math
import re

import numpy as np
import pytest
from harness import ROOT, SMALL, read_safetensors, write_megatron

# The flags of its examples/gpt3 and examples/llama, less the paths.
GPT3 = """
    --num-layers 96 --hidden-size 12288 --num-attention-heads 96 --seq-length 2048
    --max-position-embeddings 2048 --attention-backend auto --micro-batch-size 1
    --global-batch-size 1536 --rampup-batch-size 16 16 5859375 --train-iters 500000
    --weight-decay 0.1 --adam-beta1 0.9 --adam-beta2 0.95 --init-method-std 0.006 --clip-grad 1.0
    --fp16 --lr 6.0e-5 --lr-decay-style cosine --min-lr 6.0e-6 --lr-warmup-fraction .001
    --lr-decay-iters 430000 --tensor-model-parallel-size 8 --pipeline-model-parallel-size 16
    --data-path corpus --vocab-file vocab.json --merge-file merges.txt --split 949,50,1
    --log-interval 100 --save-interval 10000 --eval-interval 1000 --save ck --load ck
    --eval-iters 10 --tensorboard-dir tb"""
LLAMA3 = """
    --use-mcore-models --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336
    --num-attention-heads 32 --group-query-attention --num-query-groups 8 --kv-channels 128
    --seq-length 8192 --max-position-embeddings 8192 --position-embedding-type rope
    --rotary-base 1000000 --rotary-percent 1.0 --attention-dropout 0.0 --hidden-dropout 0.0 --swiglu
    --normalization RMSNorm --init-method-std 0.0134 --attention-backend fused --apply-layernorm-1p
    --untie-embeddings-and-output-weights --disable-bias-linear --micro-batch-size 1
    --global-batch-size 128 --train-samples 1953125000 --lr-decay-samples 1949218748
    --lr-warmup-samples 3906252 --lr 0.00015 --min-lr 0.00001 --decoupled-lr 5.0e-4
    --decoupled-min-lr 4.5e-5 --lr-decay-style cosine --clip-grad 1.0 --weight-decay 0.1
    --adam-beta1 0.9 --adam-beta2 0.95 --bf16 --grad-reduce-in-bf16 --cross-entropy-loss-fusion
    --calculate-per-token-loss --manual-gc --empty-unused-memory-level 1 --exit-duration-in-mins 235
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --fp8-format hybrid
    --fp8-amax-history-len 1024 --fp8-amax-compute-algo max --fp8-param-gather
    --tensor-model-parallel-size 1 --context-parallel-size 1 --sequence-parallel --mock-data
    --tokenizer-type NullTokenizer --vocab-size 128256 --data-cache-path cache --tiktoken-pattern v2
    --split '99,1,0' --no-create-attention-mask-in-dataloader --no-mmap-bin-files --num-workers 1
    --log-interval 1 --eval-iters 32 --eval-interval 100 --save-interval 1000 --log-throughput
    --profile --profile-step-start 4 --profile-step-end 6 --ckpt-format torch_dist
    --distributed-timeout-minutes 60 --save ck --load ck --tensorboard-dir tb"""

GPT = "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --vocab-size 100 "
LLAMA = GPT + "--position-embedding-type rope --normalization RMSNorm --swiglu "
NO_BIAS = LLAMA + "--disable-bias-linear "
STEPS = " --mock-data --train-iters 2 "
FIRST_WEIGHTS = "--mock-data --train-iters 0 --export hf --export-dtype fp32"


def without(line, *flags):
    return re.sub(rf"({'|'.join(flags)})( [^-\s]\S*)*", "", line)


def parameters_in(out):
    return int(re.search(r"([\d,]+) parameters", out)[1].replace(",", ""))


def flags_of(result):
    lines = (result.folder / "run.flags").read_text().splitlines()
    return dict(line[2:].split("=", 1) for line in lines if line.startswith("--"))


def gpt_parameters(layers, hidden, rows):
    return layers * (12 * hidden**2 + 13 * hidden) + (rows + 2) * hidden


def test_the_gpt3_example(run, tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps({str(i): i for i in range(50257)}))
    flags = ["--ranks", 1024, "--schedule", "1f1b"]
    run("plan", *flags, *GPT3.split(), "--sed", 1, "--frobnicate", device="auto").refused(
        "4 problems", "--rampup-batch-size 16 16 5859375 is not", "use --bf16", "--sed", "--frob"
    )
    line = without(GPT3, "--rampup-batch-size", "--fp16") + " --bf16"
    out = run("plan", *flags, *line.split(), device="auto").ok().out
    assert parameters_in(out) == gpt_parameters(96, 12288, 51200 + 2048)
    assert "8 data x 16 pipeline x 8 tensor" in out


def test_the_llama3_example(run):
    flags = ["--ranks", 8, "--gpu", "h200", "--schedule", "1f1b"]
    run("plan", *flags, *LLAMA3.split(), device="auto").refused(
        "2 problems", "--decoupled-lr", "--decoupled-min-lr"
    )
    line = without(LLAMA3, "--decoupled-lr", "--decoupled-min-lr")
    result = run("plan", *flags, *line.split(), "--recompute-granularity", "full", device="auto")
    assert parameters_in(result.ok().out) == 8_030_261_248
    assert "8 data x 1 pipeline" in result.out
    assert "in fp8, recomputed" in result.out

    smaller = (
        "--num-layers 2 --hidden-size 32 --ffn-hidden-size 32 --num-attention-heads 2 "
        "--num-query-groups 1 --kv-channels 16 --seq-length 16 --vocab-size 128 "
        "--global-batch-size 2 --train-samples 13 --lr-decay-samples 12 --lr-warmup-samples 4 "
        "--eval-iters 1"
    )
    result = run("train", *line.split(), *smaller.split()).ok()
    assert result.column("lr")[:2] == pytest.approx([0.000075, 0.00015])
    assert result.column("lr")[5:] == pytest.approx([0.00001])
    assert "val_loss" in result.metrics()[-1]
    assert flags_of(result)["timeout-s"] == "3600"
    assert "dropout," not in result.out


BLOCK = 2 * 32 + 4 * 32 * 32 + 3 * 32 * 64  # SwiGLU's default width is 64 here
RMS = 128 * 32 + 2 * BLOCK + 32


@pytest.mark.parametrize(
    ("flags", "parameters", "keys"),
    [
        (GPT, gpt_parameters(2, 32, 128 + 16), {"model_type": "gpt2", "attn_pdrop": 0}),
        (LLAMA, RMS + 2 * (4 * 32 + 2 * 64 + 32), {"model_type": "llama", "mlp_bias": True}),
        (NO_BIAS + "--num-query-groups 2", RMS, {"num_key_value_heads": 4, "rms_norm_eps": 1e-5}),
        (NO_BIAS + "--group-query-attention", RMS - 2 * 2 * 24 * 32, {"num_key_value_heads": 1}),
        (NO_BIAS + "--untie-embeddings-and-output-weights", RMS + 128 * 32, {}),
        (NO_BIAS + "--make-vocab-size-divisible-by 1", RMS - 28 * 32, {"vocab_size": 100}),
        (NO_BIAS + "--add-qkv-bias", RMS + 2 * 3 * 32, {"model_type": "qwen2"}),
        (
            NO_BIAS + "--qk-layernorm --kv-channels 16",
            RMS + 2 * (4096 + 32),
            {"model_type": "qwen3"},
        ),
        (NO_BIAS + "--window-size 7,0", RMS, {"model_type": "mistral", "sliding_window": 8}),
        (NO_BIAS + "--rotary-percent 0.5", RMS, {"partial_rotary_factor": 0.5}),
        (NO_BIAS + "--use-rope-scaling --rotary-base 500000", RMS, {"rope_theta": 5e5}),
        (
            NO_BIAS + "--num-experts 4 --moe-grouped-gemm",
            RMS + 2 * (3 * 3 * 32 * 64 + 4 * 32),
            {"model_type": "mixtral", "num_experts_per_tok": 2},
        ),
        (
            NO_BIAS
            + "--qk-layernorm --num-experts 4 --moe-ffn-hidden-size 16 --moe-router-pre-softmax",
            RMS + 2 * (4 * 32 + 16),
            {"model_type": "qwen3_moe", "norm_topk_prob": False},
        ),
    ],
)
def test_a_shape_builds_a_model_that_exports(run, tmp_path, flags, parameters, keys):
    result = run("train", *(flags + STEPS).split(), "--export", "hf").ok()
    assert parameters_in(result.out) == parameters
    assert keys.items() <= json.loads((tmp_path / "hf" / "config.json").read_text()).items()
    run("train", *(flags + STEPS).split(), "--model", "hf").ok()


def test_first_weights_are_drawn_as_there(run, tmp_path):
    flags = NO_BIAS + "--init-method-std 0.1 " + FIRST_WEIGHTS
    run("train", *flags.split()).ok()
    tensors = read_safetensors(tmp_path / "hf" / "model.safetensors")
    for name, std in (("up", 0.1), ("down", 0.1 / math.sqrt(2 * 2))):
        values = np.frombuffer(tensors[f"model.layers.0.mlp.{name}_proj.weight"][2], np.float32)
        assert values.std() == pytest.approx(std, rel=0.1)


def test_a_run_equals_ours_and_repeats_and_resumes_on_another_grid(run, tmp_path):
    for seed, name in enumerate("ab"):
        write_megatron(tmp_path / name, np.random.default_rng(seed).integers(0, 100, 4000))
    line = (
        NO_BIAS + "--global-batch-size 4 --train-samples 16 --use-flash-attn --deterministic-mode"
    )
    (tmp_path / "flags").write_text(f"{line} \\\n --data-path 0.7 a \\\n  0.3 b\n")
    pasted = ["--flagfile", "flags"]
    whole = run("train", *pasted, "--log-interval", 3, "--tensorboard-dir", "tb", ranks=2).ok()
    assert whole.out.count("no effect here: --use-flash-attn") == 1
    assert "--adam-beta2=0.999" in whole.out
    assert "no dropout, where its default is 0.1" in whole.out
    assert re.findall(r"step (\d)/4", whole.out) == ["3", "4"]
    assert list((tmp_path / "tb").glob("events.out.tfevents.*"))

    again = run("train", "--flagfile", whole.folder / "run.flags", ranks=2).ok()
    assert again.curve() == whole.curve()
    assert flags_of(again) == flags_of(whole)

    run("train", *(NO_BIAS + FIRST_WEIGHTS).split()).ok()
    ours = (
        "--model hf --seq-length 16 --data-path 0.7,a,0.3,b --split 969,30,1 --micro-batches 2 "
        "--data-parallel-size 2 --train-iters 4 --weight-decay 0.01 --adam-beta2 0.999 --min-lr 0 "
        "--lr-decay-style linear --deterministic"
    )
    assert run("train", *ours.split(), ranks=2).ok().curve() == whole.curve()

    saving = [*pasted, "--save", "ck", "--load", "ck"]
    run("train", *saving, "--exit-interval", 2).ok()
    rest = run("train", *saving, "--tensor-model-parallel-size", 2, ranks=2).ok()
    assert rest.column("loss") == pytest.approx(whole.column("loss")[2:], rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "dp", "tp", "stages"),
    [
        ("--pipeline-model-parallel-size 2", 4, 1, 2),
        ("--tensor-model-parallel-size 2", 4, 2, 1),
        ("--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1", 4, 1, 4),
        ("--pipeline-model-parallel-size 2 --num-virtual-stages-per-pipeline-rank 2", 4, 1, 4),
    ],
)
def test_the_data_parallel_size_follows(run, flags, dp, tp, stages):
    plan = json.loads(run("plan", *SMALL, "--ranks", 8, "--json", *flags.split()).ok().out)
    assert (plan["data_parallel_size"], plan["tensor_parallel_size"]) == (dp, tp)
    assert len(plan["layer_split"]) == stages


def test_a_few_of_its_flags_leave_our_defaults_alone(run):
    flags = "--bf16 --train-samples 9 --hidden-dropout 0.1 --hidden-dropout 0 --hidden-size 128"
    saved = flags_of(run("train", *SMALL, *flags.split()).ok())
    assert (saved["precision"], saved["train-iters"], saved["adam-beta2"]) == ("bf16", "2", "0.95")


@pytest.mark.parametrize("flags", ["--eval-iters 0", "--split 100,0,0 --eval-iters 10"])
def test_validation_is_turned_off_as_there(run, tmp_path, flags):
    write_megatron(tmp_path / "a", np.arange(400) % 100)
    line = (
        f"{GPT} --data-path a.bin a.idx --train-iters 1 --eval-interval 1 --save-interval 1 {flags}"
    )
    result = run("train", *line.split()).ok()
    assert "val_loss" not in result.metrics()[0]
    assert flags_of(result)["data-path"] == "a.bin"


def test_bench(run):
    run("bench", *(GPT + STEPS).split(), "--schedule", "1f1b", "--sequence-parallel").ok()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (GPT + "--swiglu --normalization RMSNorm", "no family of models has this shape"),
        (
            NO_BIAS + "--normalization LayerNorm",
            "llama, with --normalization rmsnorm (not layernorm)",
        ),
        (NO_BIAS + "--add-qkv-bias --qk-layernorm", "qwen2, with no --qk-layernorm"),
        (GPT + "--num-attention-heads 5", "5 does not divide --hidden-size 32"),
        (GPT + "--group-query-attention --num-query-groups 3", "3 does not divide"),
        (NO_BIAS + "--window-size 8,8", "expected LEFT,0"),
        (
            "--num-layers 2 --seq-length 8",
            "needs --hidden-size, --num-attention-heads, --vocab-size",
        ),
        ("--num-layers 2 --tokenizer-model sp.model", "give --vocab-size"),
        ("--model tiny --num-layers 5 --add-qkv-bias", "--num-layers 4 (not 5), no --add-qkv-bias"),
        ("--model llama-3.2-1b --use-rope-scaling --rope-scaling-factor 8", "32 (not 8)"),
        (GPT + "--pipeline-model-parallel-size 2", "start a multiple of 2"),
        (GPT + "--num-layers-per-virtual-pipeline-stage 3", "does not divide 2 layers"),
        (GPT + "--train-samples 8", "means --train-iters 8, but that is given as 2"),
        (GPT + "--bf16 --precision fp32", "means --precision bf16"),
        (GPT + "--attention-dropout 0.1", "there is no dropout"),
        (GPT + "--reset-position-ids", "only with --reset-attention-mask"),
        (GPT + "--tensor-model-parallel-size 0 --fp16", "2 problems"),
        (GPT + "--learning-rate 1e-4", "use --lr"),
        (GPT + "--gradient-checkpointing", "--gradient-checkpointing; --help lists all"),
    ],
)
def test_refusals(run, flags, message):
    run("train", *(flags + STEPS).split()).refused(message)


def test_the_page_names_every_flag():
    page = (ROOT / "docs" / "megatron.md").read_text()
    folder = ROOT / "launch" / "flags" / "megatron"
    names = re.findall(r'\{"([a-z0-9-]+)", &', (folder / "megatron_flags.cc").read_text())
    rules = re.findall(r'\n +\{((?:"[^"]+"\s*)+)', (folder / "foreign_flags.cc").read_text())
    names += " ".join(rules).replace('"', " ").split()
    assert [name for name in names if f"`--{name}`" not in page] == []
