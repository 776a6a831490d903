"""An engine on loopback that is sound but for one fault, and counts a token for each word.

As a program: mock_engine.py PORT FOLDER. It then notes in the folder that it was started.
"""

import json
import os
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import takewhile
from operator import eq
from pathlib import Path

CONTEXT = 512
MARKUP = "</pre><script>alert(1)</script><img src=x> | `*\x1b[2J"


class Engine(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, fault, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.fault, self.url = fault, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.headers, self.prompts, self.lock = [], [], [], threading.Lock()
        loaded = {"models": [{"size": 100, "size_vram": 0 if fault == "wrong device" else 100}]}
        as_ollama = {} if fault == "secretive" else {"/api/version": {"version": "1.2"}, "/api/ps": loaded}
        self.routes = {"/v1/models": {"data": []}} | as_ollama


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        routes = self.server.routes
        answer = routes.get(self.path, {})
        self.send(200 if self.path in routes else 404, answer if isinstance(answer, str) else json.dumps(answer))

    def do_POST(self):
        engine, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        words = " ".join(message["content"] or "" for message in body["messages"]).replace(".", " .").split()
        with engine.lock:
            again = body in engine.requests
            cached = max((len(list(takewhile(bool, map(eq, words, seen)))) for seen in engine.prompts), default=0)
            engine.requests.append(body)
            engine.headers.append(dict(self.headers))
        fault, late = engine.fault, body.get("ignore_eos") and len(body["messages"]) > 2  # in a session's second turn
        if len(words) > CONTEXT and fault != "truncation":
            return self.send(400, json.dumps({"error": {"message": "too long"}}))
        if late and fault == "dead session":
            return None
        if late and fault == "empty 200":
            return self.send(200, "")
        if late and not again and fault in ("busy", "bare 503", "429"):
            return self.send(429 if fault == "429" else 503, "{}", **({"Retry-After": "0"} if fault == "busy" else {}))
        if late and fault == "slow":
            time.sleep(0.3)
        engine.prompts.append(words)
        usage = {"prompt_tokens": len(words) if len(words) <= CONTEXT else CONTEXT // 2}
        usage |= {"completion_tokens": body["max_tokens"] // (2 if fault == "terse" else 1)}
        usage |= {} if fault == "secretive" else {"prompt_tokens_details": {"cached_tokens": cached}}
        events = [{"choices": [{"delta": self.answer(body, again)}]}]
        if not (late and fault == "cut stream"):
            events += [{"choices": [{"delta": {}, "finish_reason": "stop"}], "usage": usage}]
        return self.send(200, "".join(f"data: {json.dumps(event)}\n\n" for event in events), "text/event-stream")

    def answer(self, body, again):
        fault = self.server.fault
        if "tools" in body:
            arguments = '{"path": "notes.txt"' + {"malformed call": "", "extra argument": ', "x": 1}'}.get(fault, "}")
            return {"tool_calls": [{"index": 0, "function": {"name": "read_file", "arguments": arguments}}]}
        wrong = fault == "ignorant" or (fault == "drift" and again and "France" in json.dumps(body))
        return {"content": MARKUP if wrong else "Paris, Rome."}

    def send(self, status, text, kind="application/json", **headers):
        with suppress(OSError):
            self.send_response(status)
            for name, value in (headers | {"Content-Type": kind}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())


@contextmanager
def mock_engine(fault=None):
    with Engine(fault) as engine:
        threading.Thread(target=engine.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield engine
        finally:
            engine.shutdown()


if __name__ == "__main__":
    starts = Path(sys.argv[2], "starts")
    print(f"pid {os.getpid()}, started here before: {starts.exists()}, key {os.environ.get('MY_KEY')}", flush=True)
    starts.touch()
    Engine(None, int(sys.argv[1])).serve_forever()
