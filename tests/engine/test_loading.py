"""Bad models, short resources and damaged caches."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from tiny import LLAMA, rewritten

import tunefork
from tunefork import home
from tunefork.platform import memory


def logits(path, **options):
    with tunefork.load(path, **options) as engine:
        return engine.logits([1, 2, 3])


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "family 'mamba'; it runs llama"),
        ({"llama.block_count": 3}, {}, "blk.2.attn_norm.weight is missing"),
        ({"llama.block_count": 1}, {}, "unknown tensor 'blk.1"),
        ({"llama.block_count": 2**30}, {}, "block_count is 1073741824"),
        ({"llama.embedding_length": 128}, {}, "has shape"),
        ({"llama.embedding_length": "64"}, {}, "should be int"),
        ({"llama.attention.head_count": 0}, {}, "head_count is 0"),
        ({"llama.attention.head_count_kv": 3}, {}, "evenly"),
        ({"llama.attention.key_length": 4096}, {}, "key_length is 4096"),
        ({"llama.attention.layer_norm_rms_epsilon": float("nan")}, {}, "epsilon is nan"),
        ({"llama.context_length": None}, {}, "lacks the setting llama.context_length"),
        ({"llama.rope.dimension_count": 7}, {}, "even size"),
        ({"llama.rope.scaling.type": "yarn"}, {}, "'yarn' is not supported"),
        ({}, {"rope_freqs.weight": np.zeros(8)}, "positive numbers"),
        ({}, {"blk.0.attn_q.bias": np.zeros(64)}, "unknown tensor 'blk.0.attn_q.bias'"),
        ({}, {"blk.1.ffn_up.weight": np.zeros((96, 32))}, "has shape"),
        ({}, {"output_norm.weight": np.full(64, np.nan)}, "not finite"),
        ({}, {"blk.0.attn_v.weight": np.full((32, 64), np.nan)}, "not finite"),
        ({}, {"blk.0.attn_k.weight": np.full((32, 64), np.nan)}, "not finite"),
        ({}, {"blk.1.attn_q.weight": np.full((64, 64), np.inf)}, "not finite"),
        ({}, {"blk.1.ffn_gate.weight": np.full((96, 64), np.nan)}, "not finite"),
    ],
)
@pytest.mark.parametrize("kv", ["k8v4", "f16"])
def test_a_bad_model_is_refused_with_its_fault(tmp_path, settings, tensors, message, kv):
    with pytest.raises(tunefork.ModelError, match=message) as caught:
        logits(rewritten(tmp_path / "bad.gguf", settings, tensors), kv=kv)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "options", [{"kv": "q4"}, {"device": "cuda"}, {"draft": "lookup"}, {"threads": 0}, {"context": -1}, {"gpu": 1}]
)
def test_bad_options_are_refused_before_the_model_is_looked_for(options):
    with pytest.raises(tunefork.RequestError, match=next(iter(options))):
        tunefork.load("nowhere", **options)


def test_too_little_memory(monkeypatch):
    with tunefork.load(LLAMA) as engine:
        monkeypatch.setattr(memory, "available", lambda: 1000)
        with pytest.raises(tunefork.ResourceError, match="not enough memory for the KV cache"):
            engine.complete("Hi")
        with pytest.raises(tunefork.ResourceError, match="not enough memory for the model's weights"):
            tunefork.load(LLAMA)
        monkeypatch.undo()
        assert engine.complete("Hi", max_tokens=1).tokens


@pytest.fixture
def model(tmp_path):
    return Path(shutil.copy(LLAMA, tmp_path / "model.gguf"))


def test_a_short_disk_packs_into_memory_and_says_so(model, monkeypatch, capsys):
    expected, before = logits(LLAMA), set(home.folder("packed").glob("*.bin"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert np.array_equal(logits(model), expected)
    assert "into memory" in capsys.readouterr().err
    assert set(home.folder("packed").glob("*.bin")) == before


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: bytes(len(data)), lambda _: b""])
def test_weights_are_packed_once_and_again_only_if_damaged(model, damage, capsys):
    before = set(home.folder("packed").glob("*.bin"))
    expected = logits(model)
    (packed,) = set(home.folder("packed").glob("*.bin")) - before
    assert "Packing" in capsys.readouterr().err
    logits(model)
    assert capsys.readouterr().err == ""
    packed.write_bytes(damage(packed.read_bytes()))
    assert np.array_equal(logits(model), expected)


def test_a_changed_model_replaces_its_packed_copy(model):
    first, files = logits(model), set(home.folder("packed").glob("*.bin"))
    rewritten(model, tensors={"output_norm.weight": np.ones(64)})
    assert not np.allclose(logits(model), first)
    assert set(home.folder("packed").glob("*.bin")) == files
