"""A scripted OpenAI-compatible server on the loopback interface."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def says(text, finish="stop", **message):
    """A script's answer: status, headers and body."""
    choice = {"message": {"role": "assistant", "content": text, **message}, "finish_reason": finish}
    return 200, {}, {"choices": [choice], "usage": {"prompt_tokens": 1000, "completion_tokens": 100}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        with server.lock:
            server.requests.append(body | {"path": self.path, "key": self.headers["authorization"]})
            number = len(server.requests)
            server.active += 1
            server.most_active = max(server.most_active, server.active)
        answer = server.script(body, number)
        with server.lock:
            server.active -= 1
        if answer == "hang":
            server.closing.wait()
        if answer in ("hang", "drop"):
            return
        status, headers, content = answer
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        with suppress(OSError):
            self.send_response(status)
            for name, value in {**headers, "content-length": len(content)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def serving(script):
    """`script(body, number)` returns an answer, "hang" or "drop"."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.script, server.requests, server.active, server.most_active = script, [], 0, 0
        server.lock, server.closing = threading.Lock(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
