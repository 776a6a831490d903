import os
from pathlib import Path

import pytest
from library.folders import write_folder

from tunefork.errors import ModelError
from tunefork.library.resolve import ResolvedModel, resolve_model
from tunefork.library.variants import choose_variant, gguf_variants


def test_a_gguf_file_is_used_as_it_is(tmp_path, monkeypatch):
    (tmp_path / "tiny.gguf").touch()
    monkeypatch.chdir(tmp_path)
    expected = ResolvedModel("tiny", tmp_path / "tiny.gguf")
    assert resolve_model("tiny.gguf") == resolve_model(Path("tiny.gguf")) == expected
    assert resolve_model(".").path == expected.path
    with pytest.raises(ModelError, match="Leave out ':q4_0'"):
        resolve_model("tiny.gguf:q4_0")


def test_a_folder_has_many_spellings(tmp_path, monkeypatch):
    expected = resolve_model(write_folder(tmp_path / "owner/tiny"))
    assert expected.name == "tiny"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path))
    for spelling in ("owner/tiny", "./owner/tiny/", "~/owner/tiny", "owner/tiny/model.safetensors"):
        assert resolve_model(spelling) == expected
    assert resolve_model("owner/tiny:F16").name == "tiny:f16"


@pytest.mark.skipif(os.name == "nt", reason="Windows has no colons in names")
def test_colons_in_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("run:2", "C:/models/tiny"):
        write_folder(tmp_path / name)
        assert resolve_model(name).path.name.endswith("-q8_0.gguf")
        assert resolve_model(f"{name}:f16").path.name.endswith("-f16.gguf")


@pytest.mark.parametrize(
    "model", ["smollm2-36m", "", "models/absent.gguf", "./absent", r"C:\absent", "a\0b", "x" * 5000]
)
def test_says_what_was_tried(model):
    with pytest.raises(ModelError, match=r"not a file or folder, a hub name.*smollm2-360m"):
        resolve_model(model)


FILES = [
    "README.md",
    "mmproj-F16.gguf",
    "imatrix.gguf",
    "Tiny-1.5B-BF16.gguf",
    "Tiny-1.5B.f16.gguf",
    "Tiny-1.5B-Q4_K_M.gguf",
    "Tiny-1.5B-UD-Q4_K_M.gguf",
    "Tiny-1.5B-IQ4_XS.gguf",
    "Q8_0/Tiny-1.5B-Q8_0-00001-of-00002.gguf",
    "Q8_0/Tiny-1.5B-Q8_0-00002-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("quant", "expected"),
    [
        (None, FILES[5:6]),
        ("F16", FILES[4:5]),
        ("ud-q4_k_m", FILES[6:7]),
        ("q8_0", FILES[8:]),
        ("tiny-1.5b-bf16.gguf", FILES[3:4]),
    ],
)
def test_chooses_a_variant(quant, expected):
    assert choose_variant(gguf_variants(FILES), quant, "repo") == expected


def test_lists_the_variants_rather_than_guess():
    with pytest.raises(ModelError, match=r"no q4_k variant.*: bf16, f16, iq4_xs, q4_k_m, q8_0, ud-q4_k_m$"):
        choose_variant(gguf_variants(FILES), "q4_k", "repo")
    with pytest.raises(ModelError, match=r"several q4_0 files.*large-q4_0, small-q4_0"):
        choose_variant(gguf_variants(["small-q4_0.gguf", "large-q4_0.gguf"]), None, "repo")
    assert choose_variant(gguf_variants(["model.gguf"]), None, "repo") == ["model.gguf"]
