"""A small contract with every gate, and the command line to run it."""

import json

from bench.mock_engine import CONTEXT
from typer.testing import CliRunner

from tunefork.bench.receipts import read_receipts, runs_in
from tunefork.cli.bench import bench

STOPS = ["silent_failure", "output_drift_on_must_pass_case", "wrong_device_selection", "unrecoverable_session"]
TRACE = {"sessions": 2, "turns_per_session": 2, "stable_prefix_tokens": 128, "turn_tokens": 48, "reply_tokens": 8}
GATES = {
    "semantic_pass_rate": 1.0,
    "tool_call_schema_pass_rate": 1.0,
    "peak_memory": "<= machine_budget",
    "retry_contract": [503, "retry_after", "no_empty_success"],
    "prefix_cache_hit_rate": "reported with capacity",
}
REPLAY = {"repeats": 1, "overload_requests": 3, "settle_seconds": 0}


def write_contract(folder, ours, theirs, **changes):
    def engine(given):
        return given if isinstance(given, dict) else {"url": given.url, "device": "gpu", "cache_tokens": 4096}

    contract = {
        "version": "agent-inference.workload/v1",
        "engine_candidate": "ours",
        "baseline": "theirs",
        "engines": {"ours": engine(ours), "theirs": engine(theirs)},
        "model": {"id": "mock", "context_limit": CONTEXT},
        "agent_trace": TRACE,
        "cases": ["tool_call", "cancellation", "context_barely_fits", "context_overflows"],
        "gates": GATES,
        "stop_on": STOPS,
        "replay": REPLAY,
    }
    (folder / "contract.yaml").write_text(json.dumps(contract | changes, indent=1))
    return folder / "contract.yaml"


def command(*arguments):
    return CliRunner().invoke(bench, list(map(str, arguments)), catch_exceptions=False)


def run(contract):
    """The command's result, and the latest run's receipts."""
    result = command("run", contract, "--output", contract.parent / "runs")
    return result, read_receipts(runs_in(contract.parent / "runs")[-1])


def gates(receipt, engine="ours"):
    return {gate.name: gate.status for gate in receipt.gates[engine] if gate.status != "pass"}
