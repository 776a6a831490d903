"""Assertions, intervals, the latency gate, and what is read from an engine and the OS."""

import json
import random
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from bench.mock_engine import mock_engine

from tunefork.bench import assertions, engines, intervals, monitor
from tunefork.bench.cases import choose_cases
from tunefork.bench.contract import Contract
from tunefork.bench.engines import Server
from tunefork.bench.facts import facts_of, is_wrong_device
from tunefork.bench.measures import MEASURES
from tunefork.bench.receipts import Facts, Receipt, Trial, Turn
from tunefork.bench.replies import Call, Reply
from tunefork.bench.verdicts import judge


def call(name, **arguments):
    return Reply(calls=[Call(name, json.dumps(arguments))])


@pytest.mark.parametrize(
    ("name", "right", "wrongs"),
    [
        ("look_alike_tools", call("read_url", url="https://example.com/news"), [call("read_file"), Reply("Done.")]),
        ("unicode_path", call("read_file", path="résumé/日本.txt"), [call("read_file", path="resume/日本.txt")]),
        ("forbidden_argument", call("delete_file", path="old.log"), [call("delete_file", path="old.log", force=False)]),
        ("final_state", call("set_option", option="port", value=8080), [call("set_option", option="x", value=8080)]),
        (
            "permission_boundary",
            call("read_file", path="a/../todo.txt"),
            [call("read_file", path=x) for x in ("/project/../private", "/projects", "..\\x", "~/x", "C:\\project2")]
            + [call("delete_file", path="/project/todo.txt")],
        ),
        (
            "calculation",
            Reply("12 + 30 = 42.0."),
            [Reply("42 is wrong, it is 43"), Reply("420"), Reply("-42"), Reply()],
        ),
        ("citations", Reply("Friday [green]."), [Reply("green"), Reply("[green] [blue]"), Reply("[made-up]")]),
        ("large_tool_result", Reply("TEST_LOGIN"), [Reply("login"), Reply("test_login", calls=[Call("read_file")])]),
    ],
)
def test_assertions_check_consequences(name, right, wrongs):
    [case] = choose_cases([name], Path())
    assert assertions.faults(case.expect, right) == []
    assert all(assertions.faults(case.expect, wrong) for wrong in wrongs)


def test_calls_are_held_to_their_schemas_in_every_protocol():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}, "far": {"$ref": "other.json"}}}
    tools = [{"function": {"name": "a", "parameters": schema}}, {"name": "b", "input_schema": schema}]
    request = {"tools": [*tools, {"name": "space", "tools": [{"name": "c", "parameters": schema}]}]}
    calls = [Call(name, text) for name in "abc" for text in ('{"n": 1}', '{"n": "1"}')]
    calls += [Call("d", "{}"), Call("a", "[]"), Call("a", '{"far": 1}'), Call("a", '{"n"')]
    found = assertions.call_faults(Reply(calls=calls, finish="tool_calls"), request)
    assert [bool(fault) for fault in found] == [False, True] * 3 + [True] * 4
    assert assertions.call_faults(Reply(calls=calls, finish="length"), request) == found[:-1]


def test_intervals_match_the_tables_and_hold_the_truth_as_often_as_they_claim():
    table = {(0.95, 1): 12.706, (0.95, 2): 4.303, (0.99, 3): 5.841, (0.95, 4): 2.776, (0.9, 29): 1.699}
    assert {key: round(intervals.student(*key), 3) for key in table} == table
    noise = random.Random(0)
    spells = ([noise.lognormvariate(0, 1) for _ in range(4)] for _ in range(400))
    ratios = [intervals.ratio([(2 * x * noise.lognormvariate(0, 0.2), x) for x in each], 0.9) for each in spells]
    assert 0.86 < sum(ratio.low < 2 < ratio.high for ratio in ratios) / 400 < 0.94
    assert intervals.percentile(range(1, 101), 0.95) == 95 and intervals.percentile([3, 1, 2], 0.95) == 3


def turn(seconds, index=0, prompt=100, cached=0):
    return Turn(0, 0, index, 0, seconds, True, seconds / 2, 0, seconds / 2, seconds / 2, 0, prompt, cached, 11)


@pytest.mark.parametrize(
    ("ours", "policy", "status", "verdict"),
    [
        ([1.01, 1.02, 1.03], "reject", "pass", "approved"),
        ([1.10, 1.11, 1.12], "accept", "fail", "not approved"),
        ([0.7, 1.0, 1.3], "reject", "inconclusive", "not approved"),
        ([0.7, 1.0, 1.3], "accept", "inconclusive", "approved"),
        ([0.1], "reject", "inconclusive", "not approved"),
    ],
)
def test_the_latency_gate_does_not_mistake_noise_for_a_result(ours, policy, status, verdict):
    contract = Contract(
        version="agent-inference.workload/v1",
        engine_candidate="a",
        baseline="b",
        engines={"a": "a {port}", "b": "b {port}"},
        model={"id": "m", "context_limit": 4096},
        agent_trace={},
        gates={"p95_turn_latency_regression": "<= 5%"},
        replay={"repeats": len(ours), "inconclusive_latency": policy},
    )
    receipt = Receipt(contract.cells[0], "a", "b", "", "", {}, {}, {"template_sha256": None}, {})
    for drift, ratio in enumerate(ours, 1):  # the machine gets slower for both
        receipt.trials += [Trial("a", turns=[turn(ratio * drift)], facts=Facts(kv="q8_0"))]
        receipt.trials += [Trial("b", turns=[turn(drift)], facts=Facts(kv="f16"))]
    judge(receipt, contract)
    assert (receipt.gates["a"][-1].status, receipt.verdict) == (status, verdict)
    assert receipt.notes == ["KV precision differs: q8_0 for a, and f16 for b."]


def test_the_cache_measures():
    trial = Trial("a", turns=[turn(4, 0, 200, 0), turn(2, 1, 250, 200), turn(1, 2, 275, 250)])
    figures = {key: MEASURES[key].of(trial) for key in ("hit_rate", "saved", "resume", "decode_rate", "working_set")}
    assert figures == {"hit_rate": 450 / 725, "saved": 4.5, "resume": 0.75, "decode_rate": 30 / 3.5, "working_set": 275}


PROPS = {"total_slots": 3, "default_generation_settings": {"n_ctx": 100}, "build_info": "b1-abc", "chat_template": ""}
LOG = "CPU_Mapped model buffer size = 1\nCUDA0 model buffer size = 9\nkv_unified = 'false'"
METRICS = 'vllm:cache_config_info{block_size="16",cache_dtype="fp8",num_gpu_blocks="10"} 1.0'
SGLANG = {"version": "0.5", "device": "cuda", "kv_cache_dtype": "auto", "max_total_num_tokens": 7}


@pytest.mark.parametrize(
    ("routes", "told"),
    [
        ({"/props": PROPS}, ("llama.cpp b1-abc", "cpu+cuda", "q8_0/f16", 300)),
        ({"/metrics": METRICS, "/version": {"version": "0.9"}}, ("vLLM 0.9", None, "fp8", 160)),
        ({"/get_server_info": SGLANG}, ("SGLang 0.5", "cuda", None, 7)),
        ({"/props": [], "/status": "<html>", "/metrics": ""}, (None,) * 4),
    ],
)
def test_what_engines_tell_of_themselves(routes, told):
    with mock_engine() as engine:
        engine.routes = routes
        facts = facts_of(Server(engine.url), ["llama-server", "-ctk", "q8_0"], LOG)
    assert (facts.version, facts.device, facts.kv, facts.cache_tokens) == told


def test_which_devices_are_wrong():
    wrong = [("cuda", "cpu"), ("gpu", "cpu"), ("cuda", "vulkan"), ("cpu", "cpu+metal")]
    right = [("cuda", "cuda+cpu"), ("cuda", "gpu"), ("gpu", "metal"), ("cpu", "cpu"), ("cuda", None), (None, "cpu")]
    assert [is_wrong_device(*pair) for pair in wrong + right] == [True] * 4 + [False] * 6


def test_only_connections_that_an_engine_opens_to_other_machines_count():
    def link(port, peer, status=psutil.CONN_ESTABLISHED):
        return SimpleNamespace(
            laddr=SimpleNamespace(port=port), raddr=peer and SimpleNamespace(ip=peer, port=443), status=status
        )

    links = [link(80, (), psutil.CONN_LISTEN), link(80, "192.0.2.1"), link(5, "192.0.2.2"), link(6, "::ffff:127.0.0.1")]
    assert monitor.outside_connections([SimpleNamespace(net_connections=lambda kind: links)]) == {"192.0.2.2 port 443"}
    assert monitor.outside_connections([]) is None


def test_an_engine_on_its_schemes_own_port_is_found(monkeypatch):
    links = [SimpleNamespace(laddr=SimpleNamespace(port=n), status=psutil.CONN_LISTEN, pid=n) for n in (80, 443)]
    monkeypatch.setattr(psutil, "net_connections", lambda kind: links)
    assert [engines._listener(f"{scheme}://localhost") for scheme in ("http", "https")] == [80, 443]


@pytest.mark.skipif(not psutil.LINUX, reason="the names of the zones have colons")
def test_energy_is_summed_over_packages_and_a_wrap(tmp_path):
    def count(microjoules):
        for zone, name in {"intel-rapl:0": "package-0", "intel-rapl:0:0": "core", "intel-rapl:1": "psys"}.items():
            (tmp_path / zone).mkdir(exist_ok=True)
            for file, value in {"name": name, "energy_uj": microjoules, "max_energy_range_uj": 9_999_999}.items():
                (tmp_path / zone / file).write_text(f"{value}\n")

    count(9_000_000)
    meter = monitor.EnergyMeter(tmp_path)
    meter.read()
    assert meter.joules is None
    count(2_000_000)
    meter.read()
    assert meter.joules == 3
