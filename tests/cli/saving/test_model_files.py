"""Hugging Face configs and folders."""

import json
import shutil

import numpy as np
import pytest
from harness import REFERENCES, read_safetensors, reference_run, write_safetensors


class Folder:
    """A copy of the untied reference model, to edit and then train on."""

    def __init__(self, run, tmp_path):
        self.run, self.path = run, tmp_path / "model"
        shutil.copytree(REFERENCES / "untied", self.path)
        self.weights = self.path / "model.safetensors"
        self.config = json.loads((self.path / "config.json").read_text())
        self.tensors = read_safetensors(self.weights)
        self.expected, self.flags = reference_run("untied", tmp_path)

    def save(self):
        (self.path / "config.json").write_text(json.dumps(self.config))
        write_safetensors(self.weights, self.tensors)
        return self

    def train(self):
        return self.run("train", *self.flags, "--model", self.path)

    def assert_matches(self, tolerance=1e-5):
        assert self.train().ok().column("loss") == pytest.approx(
            self.expected["loss"], abs=tolerance
        )


@pytest.fixture
def folder(run, tmp_path):
    return Folder(run, tmp_path)


def test_old_spelling_with_a_byte_order_mark_and_crlf(folder):
    rope = folder.config.pop("rope_parameters")
    folder.config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    rope["type"] = rope.pop("rope_type")
    text = "\ufeff" + json.dumps(folder.config, indent=1).replace("\n", "\r\n")
    (folder.path / "config.json").write_bytes(text.encode())
    folder.assert_matches()


def test_shards_behind_symbolic_links(folder, tmp_path):
    folder.weights.unlink()
    weight_map = {name: f"part{i % 3}.safetensors" for i, name in enumerate(folder.tensors)}
    for shard in set(weight_map.values()):
        part = {
            name: tensor for name, tensor in folder.tensors.items() if weight_map[name] == shard
        }
        write_safetensors(tmp_path / shard, part)
        (folder.path / shard).symlink_to(tmp_path / shard)
    (folder.path / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": weight_map})
    )
    folder.assert_matches()


@pytest.mark.parametrize("dtype", ["F16", "BF16"])
def test_half_precision_weights_are_widened_exactly(folder, dtype):
    narrow = {}
    for name, (_, shape, data) in folder.tensors.items():
        values = np.frombuffer(data, np.float32).copy()
        values[0] = 3e-7  # subnormal in FP16
        bits = values.astype(np.float16) if dtype == "F16" else values.view(np.uint16)[1::2]
        wide = bits.astype(np.float32) if dtype == "F16" else bits.astype(np.uint32) << 16
        narrow[name] = (dtype, shape, bits.tobytes())
        folder.tensors[name] = ("F32", shape, wide.tobytes())
    expected = folder.save().train().ok().curve()
    folder.tensors = narrow
    assert folder.save().train().ok().curve() == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mamba"}, 'model_type is "mamba"'),
        ({"model_type": None}, "model_type is missing"),
        ({"hidden_act": "relu"}, 'hidden_act is "relu"'),
        ({"rope_scaling": {"rope_type": "dynamic"}}, 'rope_type is "dynamic"'),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"quantization_config": {}}, "quantization_config"),
        ({"hidden_size": "32"}, 'hidden_size is "32"'),
        ({"hidden_size": 2**40}, "hidden_size"),
        ({"num_hidden_layers": 10**6}, "from 1 to 1024"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"tie_word_embeddings": "no"}, "tie_word_embeddings"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs from the embedding"),
        ({"num_hidden_layers": 2}, "model.layers.2.input_layernorm.weight has no place"),
        ({"num_hidden_layers": 4}, "model.layers.3.input_layernorm.weight, which is missing"),
        ({"intermediate_size": 57}, "has shape [56, 32], but config.json needs [57, 32]"),
    ],
)
def test_a_config_is_honoured_or_refused_by_name(folder, change, message):
    folder.config |= change
    folder.save().train().refused(message)


def test_dropout_is_reported_as_not_applied(folder):
    folder.config["attention_dropout"] = 0.1
    assert "dropout is not applied" in folder.save().train().ok().out


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-1], "cut short"),
        ("model.safetensors", lambda data: data + b"\0", "leave a gap"),
        ("model.safetensors", lambda _: b"version https://git-lfs", "Git LFS"),
        ("model.safetensors", lambda data: data.replace(b'"F32"', b'"I32"', 1), "is I32"),
        ("model.safetensors", lambda data: data.replace(b'"F32"', b'"F16"', 1), "does not match"),
        ("config.json", lambda data: data[:-9], "not valid JSON"),
        ("config.json", lambda data: data.replace(b"{", b'{"vocab_size": 1,', 1), "appears twice"),
        ("config.json", lambda _: b"[" * 10**5, "nests deeper"),
    ],
)
def test_damaged_files(folder, name, damage, message):
    (folder.path / name).write_bytes(damage((folder.path / name).read_bytes()))
    folder.train().refused(message)


def test_a_folder_without_weights_is_not_silently_random(folder):
    folder.weights.unlink()
    folder.train().refused("has no model.safetensors")
