import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest


@pytest.fixture
def server():
    """An OpenAI-compatible server whose `reply(request)` gives text, an HTTP status, or (text, finish reason)."""
    state = SimpleNamespace(reply=None, requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            request["prompt"] = request["messages"][-1]["content"]
            state.requests.append(request)
            reply = "Hi" if request["prompt"] == "Hello" else state.reply(request)
            if reply == "hang":
                return time.sleep(1)
            text, finish = reply if isinstance(reply, tuple) else (reply, "stop")
            text = json.dumps(text) if isinstance(text, dict) else text
            choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish}
            body = {"choices": [choice], "usage": {"completion_tokens": 10}}
            if isinstance(reply, int):
                body = {"error": {"message": f"refused {self.headers['Authorization']}"}}
            self.send_response(reply if isinstance(reply, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{http.server_port}/v1"
        state.flags = ["--engine", state.url, "--model", "scripted", "--batch-size", 4]
        yield state
        http.shutdown()
