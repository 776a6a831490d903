"""A provider of both kinds, on loopback. Its events are checked against the official SDKs' own types."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from anthropic.types import RawMessageStreamEvent
from openai.types.chat import ChatCompletionChunk
from pydantic import TypeAdapter

THOUGHT, TEXT, ARGUMENTS, SIGNATURE = "Let me look.", "Hère it is.", '{"path": "a.py"}', "signed"
CACHED, COMPUTED, GENERATED = 70, 30, 9


def halves(text):
    return text[:4], text[4:]


def openai_events(calls):
    deltas = [{"role": "assistant"}, *({"reasoning_content": x} for x in halves(THOUGHT))]
    deltas += [{"content": x} for x in halves(TEXT)]
    for index in range(calls):
        deltas.append({"tool_calls": [{"index": index, "id": f"read:{index}", "function": {"name": "read"}}]})
    for piece in halves(ARGUMENTS):
        deltas += [{"tool_calls": [{"index": index, "function": {"arguments": piece}}]} for index in range(calls)]
    usage = {"prompt_tokens": CACHED + COMPUTED, "completion_tokens": GENERATED}
    usage |= {"total_tokens": sum(usage.values()), "prompt_tokens_details": {"cached_tokens": CACHED}}
    chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls" if calls else "stop"}]})
    chunks.append({"choices": [], "usage": usage})
    chunks = [{"id": "1", "object": "chat.completion.chunk", "created": 0, "model": "theirs"} | x for x in chunks]
    TypeAdapter(list[ChatCompletionChunk]).validate_python(chunks)
    return [*chunks, "[DONE]"]


def anthropic_events(calls):
    thoughts = [{"type": "thinking_delta", "thinking": x} for x in halves(THOUGHT)]
    inputs = [{"type": "input_json_delta", "partial_json": x} for x in halves(ARGUMENTS)]
    signature = {"type": "signature_delta", "signature": SIGNATURE}
    blocks = [
        ({"type": "thinking", "thinking": "", "signature": ""}, [*thoughts, signature]),
        ({"type": "text", "text": ""}, [{"type": "text_delta", "text": x} for x in halves(TEXT)]),
        *(({"type": "tool_use", "id": f"toolu_{n}", "name": "read", "input": {}}, inputs) for n in range(calls)),
    ]
    usage = {"input_tokens": 10, "cache_creation_input_tokens": COMPUTED - 10, "cache_read_input_tokens": CACHED}
    message = {"id": "1", "type": "message", "role": "assistant", "model": "theirs", "content": []}
    events = [{"type": "message_start", "message": message | {"usage": usage | {"output_tokens": 1}}}]
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    ending = {"stop_reason": "tool_use" if calls else "end_turn"}
    events.append({"type": "message_delta", "delta": ending, "usage": {"output_tokens": GENERATED}})
    events.append({"type": "message_stop"})
    TypeAdapter(list[RawMessageStreamEvent]).validate_python(events)
    return [{"type": "ping"}, *events]


class Provider(ThreadingHTTPServer):
    """It calls `read` twice if there are tools and no result yet. `script`, if set, answers instead."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.requests, self.script = f"http://127.0.0.1:{self.server_port}", [], None
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(self)
        make = {"/v1/chat/completions": openai_events, "/v1/messages": anthropic_events}[self.path]
        self.events = make(2 * ("tools" in self.body and "the contents" not in json.dumps(self.body)))
        (self.server.script or Handler.stream)(self)

    def stream(self, events=None):
        texts = (x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in events or self.events)
        text = ": hello\r\n\r\n" + "".join(f"data: {text}\r\n\r\n" for text in texts)
        self.answer(200, text, {"Content-Type": "text/event-stream"})

    def answer(self, status, content, headers=None):
        self.send_response(status)
        for header in (headers or {}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

    def await_hangup(self):
        self.hung_up = self.rfile.read(1) == b""

    def log_message(self, *_):
        pass
