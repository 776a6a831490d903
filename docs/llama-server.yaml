# tunefork against llama-server, for the matrix in bench.md. It needs llama-server on the PATH; in MODEL the path of
# SmolLM2 360M Instruct, converted and quantized to Q4_0 by llama.cpp's own tools; and in FLASH `on` or `off`.
version: agent-inference.workload/v1
harness_version: 1

engine_candidate: tunefork
baseline: llama.cpp

# Neither speculates. llama.cpp has a slot with a whole context for each session, and f16 KV, which is its fast path.
engines:
  tunefork:
    command: tunefork serve {model} --port {port} --threads {threads} --context {context} --device cpu --draft off
    env: {TUNEFORK_HOME: "{state}"}
    device: cpu
  llama.cpp:
    command: llama-server -m {model} --port {port} --threads {threads} -np {sessions} -c {total_context} -fa ${FLASH}

model:
  id: smollm2-360m
  file: ${MODEL}
  quantization: q4_0
  context_limit: 2816

agent_trace:
  - {sessions: [1, 3, 6], turns_per_session: 4, stable_prefix_tokens: 512, tool_pause_seconds: 0.5}
  - {sessions: 1, turns_per_session: 4, stable_prefix_tokens: 2048, tool_pause_seconds: 0}

# The model's template has no place for tools, and llama-server then leaves them out. So no case here has any.
cases: [cancellation, context_overflows]

gates:
  semantic_pass_rate: 1.0
  p95_turn_latency_regression: "<= 5%"
  peak_memory: "<= machine_budget"
  retry_contract: [503, retry_after, no_empty_success]
  prefix_cache_hit_rate: "reported with capacity"

stop_on: [silent_failure, output_drift_on_must_pass_case, wrong_device_selection, unrecoverable_session]

replay: {repeats: 3, settle_seconds: 0.5}
