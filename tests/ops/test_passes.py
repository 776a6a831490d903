from collections import Counter

from tiny import DATA, LLAMA, rewritten

from tunefork.devices.cpu import buffers
from tunefork.devices.cpu.lowering import Buffer, Lowering
from tunefork.models import build_model
from tunefork.ops import nodes, passes
from tunefork.ops.plan import Plan
from tunefork.platform.memory import address
from tunefork.quant import types
from tunefork.quant.kv import CODECS
from tunefork.weights.gguf_file import read_gguf


def prepared(path):
    return passes.prepare(Plan({"logits": build_model(read_gguf(path)).logits}))


def test_fusion_leaves_only_what_cannot_be_merged(tmp_path):
    plan = prepared(rewritten(tmp_path / "model.gguf", quantize="Q4_0"))
    assert Counter(type(op).__name__ for op in plan.ops) == {
        "Embed": 1,
        "Angles": 1,
        "RmsNorm": 5,
        "MatMul": 2 * 6 + 1,
        "CacheWrite": 2,
        "Attention": 2,
        "Select": 2,
        "Quantize": 1,  # of the last attention's wanted rows
    }


def test_the_last_ffn_and_the_head_run_on_wanted_rows_only():
    plan = prepared(LLAMA)
    counts = Lowering(plan, CODECS["f16"]).counts
    narrowed = {
        weight.name.removesuffix(".weight") for op in plan.ops if counts[op] == "wanted" for weight in op.weights
    }
    last = {f"blk.1.{name}" for name in ("attn_output", "ffn_norm", "ffn_gate", "ffn_up", "ffn_down")}
    assert narrowed == last | {"output_norm", "token_embd"}


def test_a_result_with_two_readers_is_not_fused_away():
    x = nodes.Input("x", 32)
    product = nodes.MatMul(x, nodes.Weight("w", types.F32, (32, 32)))
    fused = passes.fuse(Plan({"sum": nodes.Add(x, product), "tap": product}))
    assert [type(op) for op in fused.ops] == [nodes.Input, nodes.MatMul, nodes.Add]


def test_a_very_deep_plan():
    x = op = nodes.Input("x", 8)
    for _ in range(5000):
        op = nodes.Add(op, x)
    assert len(Lowering(passes.prepare(Plan({"out": op})), CODECS["f16"]).calls) == 5001


def test_layers_share_buffers_but_never_a_count():
    calls = Lowering(prepared(DATA / "qwen35moe.gguf"), CODECS["f16"]).calls
    places = {buffer: address(memory) for buffer, memory in buffers.allocate(calls, []).items()}
    counts = {call.count for call in calls if isinstance(call.count, Buffer)}
    assert len(set(places.values())) < len(places) / 2
    assert [list(places.values()).count(places[count]) for count in counts] == [1, 1, 1]
