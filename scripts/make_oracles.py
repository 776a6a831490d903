"""Write the logits that the tests hold tunefork to, as `transformers` computes them, into tests/data.

For each family: a tiny random model as safetensors, the same model from llama.cpp's own converter, and its logits.
For SmolLM2-135M: the likeliest tokens' log-probabilities on a passage of Moby-Dick.

Usage: python scripts/make_oracles.py LLAMA_CPP_SOURCE_DIR   (needs torch, transformers and llama.cpp's converter)
"""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers
from huggingface_hub import hf_hub_download

DATA = Path(__file__).parent.parent / "tests/data"
CONTROLS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
PIECES = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ab"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
COMMON = {"vocab_size": len(PIECES) + len(CONTROLS), "max_position_embeddings": 2048, "hidden_size": 64}
COMMON |= {"bos_token_id": None, "pad_token_id": None, "eos_token_id": len(PIECES) + 2}
LLAMA = {"intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]},
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
CONFIGS = {
    "qwen2": transformers.Qwen2Config(**COMMON, **LLAMA, tie_word_embeddings=True),
    "qwen3": transformers.Qwen3Config(**COMMON, **LLAMA, head_dim=24, tie_word_embeddings=True),
    "qwen3moe": transformers.Qwen3MoeConfig(**COMMON, **LLAMA, **EXPERTS, head_dim=16, norm_topk_prob=True),
    "qwen35": transformers.Qwen3_5TextConfig(**COMMON, **HYBRID, intermediate_size=64, tie_word_embeddings=True),
    "qwen35moe": transformers.Qwen3_5MoeTextConfig(**COMMON, **HYBRID, **EXPERTS, shared_expert_intermediate_size=64),
    "llama": transformers.LlamaConfig(**COMMON, **LLAMA, tie_word_embeddings=True),
    "llama3": transformers.LlamaConfig(
        **COMMON,
        **LLAMA,
        head_dim=32,
        rope_parameters=LLAMA3_ROPE | {"rope_theta": 500.0, "original_max_position_embeddings": 64},
    ),
}


def write_tiny(name: str, config: transformers.PretrainedConfig) -> None:
    folder = DATA / name
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # norms too, whose initial ones would hide mistakes
            noise = torch.randn_like(parameter)
            drawn = parameter + 0.3 * noise if parameter.ndim == 1 else noise * 1.2 * parameter.shape[-1] ** -0.5
            parameter.copy_(drawn.bfloat16())
        tokens = torch.randint(config.vocab_size, (1, 96))
        np.savez(folder.with_suffix(".npz"), tokens=tokens[0].numpy(), logits=model(tokens).logits[0].half().numpy())
    model.bfloat16().save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({p: n for n, p in enumerate(PIECES)}, [("a", "b")]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": CONTROLS[2]}))
    convert(folder, config.architectures or [type(model).__name__])


def convert(folder: Path, architectures: list[str]) -> None:
    """Run the converter as it is, but for its vocabulary, which it recognises only by hash."""
    import conversion

    def set_vocab(self) -> None:
        writer = self.gguf_writer
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(PIECES + CONTROLS)
        writer.add_token_types([1] * len(PIECES) + [3] * len(CONTROLS))
        writer.add_token_merges(["a b"])
        writer.add_eos_token_id(COMMON["eos_token_id"])
        writer.add_chat_template(TEMPLATE)

    conversion.get_model_class(architectures[0]).set_vocab = set_vocab
    sys.argv[1:] = [str(folder), "--outtype", "bf16", "--outfile", str(folder.with_suffix(".gguf"))]
    sys.argv += ["--no-mtp"] * folder.name.startswith("qwen35")  # `transformers` writes no drafter
    runpy.run_module("convert_hf_to_gguf", run_name="__main__")


def write_smollm2() -> None:
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = (DATA / "moby-dick-excerpt.txt").read_text(encoding="utf-8")
    tokens = tokenizers.Tokenizer.from_file(hf_hub_download(repo, "tokenizer.json")).encode(text).ids[:600]
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32)(
            torch.tensor([tokens])
        ).logits
    logs, likeliest = logits[0].log_softmax(-1).topk(32)
    np.savez(DATA / "smollm2-135m.npz", tokens=tokens, likeliest=likeliest.numpy().astype(np.uint16), logs=logs.numpy())


if __name__ == "__main__":
    sys.path[:0] = [sys.argv[1], str(Path(sys.argv[1], "gguf-py"))]
    for family, settings in CONFIGS.items():
        write_tiny(family, settings)
    write_smollm2()
