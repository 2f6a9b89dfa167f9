"""The real `openai` client against a local server that sends what real servers have been seen to."""

import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from lrs.core.prompt import PromptStyle
from lrs.engines.openai import ASKS, OpenAIEngine
from lrs.engines.protocol import Sampling
from lrs.errors import LRSError


def chat_reply(finish="stop", **message):
    return 200, {"choices": [{"message": message, "finish_reason": finish}], "usage": {"completion_tokens": 3}}


@pytest.fixture
def server():
    """`reply(request)` gives a status, and a body as text or JSON. Only `Q` is scripted; None asks for the models."""
    state = SimpleNamespace(reply=None, requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            if request and request["messages"][-1]["content"] != "Q":
                status, body = chat_reply(content="Hi")
            else:
                state.requests.append(request)
                status, body = state.reply(request)
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{http.server_port}"
        yield state
        http.shutdown()


def ask(server, reply, count=1, model="m"):
    server.reply = reply if callable(reply) else lambda request: reply
    with closing(OpenAIEngine(server.url, model, concurrency=1)) as engine:
        return [done for (done,) in engine.generate([PromptStyle().chat("Q")] * count, Sampling(max_tokens=9))]


def test_the_token_limit_takes_the_name_that_the_server_asks_for(server):
    refusal = 400, {"error": {"message": "'max_tokens' is not supported. Use 'max_completion_tokens' instead."}}
    done = ask(server, lambda request: refusal if "max_tokens" in request else chat_reply(content="4"), count=2)
    assert [completion.text for completion in done] == ["4", "4"]
    assert [request.get("max_completion_tokens") for request in server.requests] == [None, 9, 9]


def test_a_models_own_sampling_settings_are_turned_off_where_the_server_has_them(server):
    ask(server, chat_reply(content="4"))
    assert server.requests.pop()["repetition_penalty"] == 1
    refusal = 400, {"error": {"message": "Unrecognized request argument supplied: top_k"}}
    done = ask(server, lambda request: refusal if "top_k" in request else chat_reply(content="4"), count=2)
    assert [completion.text for completion in done] == ["4", "4"]
    assert [request.get("top_k") for request in server.requests] == [0, None, None]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    ("message", "text", "truncated"),
    [
        ({"content": parts("It is ", "4.")}, "It is 4.", False),
        ({"content": [{"type": "thinking", "thinking": parts("3?")}, *parts("4")]}, "<think>3?</think>4", False),
        ({"content": "4", "reasoning_content": "3?"}, "<think>3?</think>4", False),
        ({"content": None, "reasoning": "3?"}, "<think>3?", True),
        ({"content": "<think>3?"}, "<think>3?", True),
        ({"content": "It is", "finish": "length"}, "It is", True),
        ({"content": None, "refusal": "No."}, "No.", False),
    ],
)
def test_every_form_of_message_gives_its_text(server, message, text, truncated):
    (done,) = ask(server, chat_reply(**message))
    assert (done.text, done.truncated, done.tokens) == (text, truncated, 3)


@pytest.mark.parametrize("reason", ["error", "abort", "content_filter", "insufficient_system_resource"])
def test_a_broken_off_reply_is_asked_for_again_then_reported_and_never_returned(server, reason):
    with pytest.raises(LRSError, match=f"finish_reason '{reason}'.*'Q'"):
        ask(server, chat_reply(reason, content="3"))
    assert len(server.requests) == ASKS
    replies = iter([chat_reply(reason, content="3"), chat_reply(content="4")])
    assert ask(server, lambda request: next(replies))[0].text == "4"


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        ("", "blank"),
        ("<html>Sign in", "Sign in"),
        ("null", "null"),
        ({"choices": []}, "choices"),
        ({"choices": [{"message": None}]}, "message"),
        (chat_reply(content=4)[1], "content"),
        ({"error": {"message": "overloaded"}}, "overloaded"),
    ],
)
def test_a_success_with_no_completion_is_a_message(server, body, shown):
    with pytest.raises(LRSError, match=f"sent no chat completion.*{shown}"):
        ask(server, (200, body))


@pytest.mark.parametrize("body", ["", {"data": []}, {"data": None}, []])
def test_an_empty_list_of_models_is_a_message(server, body):
    with pytest.raises(LRSError, match="sent no model"):
        ask(server, (200, body), model=None)


def test_without_a_name_the_first_model_is_asked(server):
    ask(server, lambda request: chat_reply(content="4") if request else (200, {"data": [{"id": "one"}]}), model=None)
    assert server.requests[-1]["model"] == "one"
