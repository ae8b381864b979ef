"""`kvffi serve`, driven by OpenAI's own client, against the plain model's answers.

One test runs the command. The others share a server in this process, which starts quickly and can
be looked into.
"""

import contextlib
import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from hugging_face.families import tiny
from kvffi.cli import main
from llm.models import write_tiny
from waiting import eventually

openai = pytest.importorskip("openai", reason="needs the `serve` extra")

POOL, CONTEXT = 4096, 8192
DOCUMENT = "".join(f"{number:04} " for number in range(400))  # a token for each character


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model that answers in small letters, and never stops of itself."""
    folder = write_tiny(tmp_path_factory.mktemp("model"))
    for name, changes in {
        "config.json": {"max_position_embeddings": CONTEXT},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    others = [token for token in range(259) if not ord("a") <= token <= ord("z")]
    transformers.GenerationConfig(suppress_tokens=others).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def plain(folder):
    return answerer(folder)


def answerer(folder):
    """Returns what transformers alone answers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def answer(text, count=8, seed=0, **settings):
        ids = tokenizer.apply_chat_template(user(text), return_tensors="pt")["input_ids"]
        torch.manual_seed(seed)
        tokens = model.generate(ids, max_new_tokens=count, **settings)
        return tokenizer.decode(tokens[0, ids.shape[1] :])

    return answer


def user(content):
    return [{"role": "user", "content": content}]


class Client(openai.OpenAI):
    def __init__(self, url, model):
        http = openai.DefaultHttpxClient(trust_env=False)
        super().__init__(base_url=url, api_key="none", max_retries=0, http_client=http)
        self.model = model

    def ask(self, content, count=8, salt=None, **options):
        if salt is not None:
            options["extra_body"] = {"cache_salt": salt}
        options = {"model": self.model, "max_tokens": count} | options
        return self.chat.completions.create(messages=user(content), **options)

    def answer(self, *arguments, **options):
        return self.ask(*arguments, **options).choices[0].message.content


def pieces(stream):
    return (own.delta.content for chunk in stream for own in chunk.choices if own.delta.content)


@contextlib.contextmanager
def serving(folder, **options):
    from kvffi.transformers._server import Server

    server = Server(folder, "float32", "cpu", max_tokens=POOL, **options)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread = threading.Thread(target=server.run, args=[listener])
        thread.start()
        try:
            with Client(url, folder) as client:
                client.engine = server.engine
                yield client
        finally:
            server.stop()
            thread.join()


@pytest.fixture(scope="module")
def client(folder):
    with serving(folder) as client:
        yield client


def test_the_command_serves_and_a_restart_finds_its_prompts(folder, plain, tmp_path):
    questions = [f"Question {number}?" * (number + 1) for number in range(8)]
    command = [sys.executable, "-m", "kvffi", "serve", folder, "--port", "0", "--dtype", "float32"]
    command += ["--store", str(tmp_path), "--store-limit", "1GiB"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while not (url := re.search(r"^serving .* at (http://127\.0\.0\.1:\S+)", log, re.M)):
                log += (line := process.stderr.readline())
                assert line, log
            client = Client(url[1], folder)
            reply = client.ask("Hello")
            assert reply.choices[0].message.content == plain("Hello")
            assert (reply.model, reply.choices[0].finish_reason) == (folder, "length")
            assert "".join(pieces(client.ask("Hello", stream=True))) == plain("Hello")

            # Eight answers finish beside a long one, which is then cancelled.
            with client.ask("Go on", CONTEXT, stream=True) as endless:
                next(pieces(endless))
                with ThreadPoolExecutor(8) as threads:
                    assert list(threads.map(client.answer, questions)) == [*map(plain, questions)]

            first = client.ask(DOCUMENT, salt="tenant")
            assert first.usage.prompt_tokens_details.cached_tokens == 0
            process.send_signal(signal.SIGTERM)
            log = process.communicate(timeout=120)[1]
            assert process.returncode == 0 and "Traceback" not in log, log
        finally:
            process.kill()

    with serving(folder, store=tmp_path) as client:
        again = client.ask(DOCUMENT, salt="tenant")
    assert again.choices[0].message.content == first.choices[0].message.content == plain(DOCUMENT)
    assert again.usage.prompt_tokens_details.cached_tokens > 2000 - 64  # stores hold whole chunks


def test_requests_run_at_once_and_end_when_their_clients_leave(client):
    cache, steps = client.engine.attached.cache, []
    with client.engine.model.register_forward_hook(lambda *_: steps.append(None)):
        streams = [client.ask(f"Count from {n}", POOL, stream=True) for n in range(8)]
        for stream in streams:
            next(pieces(stream))
        assert cache.stats().sequences == 8
        for stream in streams:
            stream.close()
        eventually(lambda: cache.stats().sequences == 0, 120)
        with pytest.raises(openai.APITimeoutError):
            client.ask("Count for ever", POOL, timeout=0.3)
        eventually(lambda: cache.stats().sequences == 0, 120)
    assert len(steps) < POOL / 2  # so none of them ran to its end


def test_each_request_has_its_own_seed(client, plain):
    def sample(seed):
        return client.answer("Hello", 20, seed=seed, temperature=1.5, top_p=0.9)

    settings = {"do_sample": True, "temperature": 1.5, "top_p": 0.9}
    expected = [plain("Hello", 20, seed, **settings) for seed in (1, 2)]
    with ThreadPoolExecutor(6) as threads:
        *seeded, one, other = threads.map(sample, [1, 2, 1, 2, None, None])
    assert seeded == expected * 2 and len({one, other, *expected}) == 4


def test_a_stop_string_ends_an_answer(client, plain):
    whole = plain("Hello", 12)
    reply = client.ask("Hello", 12, stop=[whole[3:6]]).choices[0]
    assert reply.message.content == whole[: whole.index(whole[3:6]) + 3]
    assert reply.finish_reason == "stop"


def test_only_a_salted_request_learns_its_cached_tokens(client):
    def cached(salt):
        details = client.ask(DOCUMENT[:100], 1, salt).usage.prompt_tokens_details
        return details and details.cached_tokens >= 96

    salts = [None, None, "a", "b", "a"]
    assert [cached(salt) for salt in salts] == [None, None, False, False, True]


@pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI has done with /v1/completions
@pytest.mark.parametrize("stream", [False, True])
def test_every_endpoint_reports_cached_tokens(client, stream):
    text = DOCUMENT[100:200]
    options = {"model": client.model, "stream": stream, "extra_body": {"cache_salt": f"{stream}"}}
    short = options | {"max_tokens": 2, "stream_options": {"include_usage": True}}

    def last(reply):
        return list(reply)[-1] if stream else reply

    def completion():
        return last(client.completions.create(prompt=text, **short)).usage.prompt_tokens_details

    def chat():
        reply = client.chat.completions.create(messages=user(text), **short)
        return last(reply).usage.prompt_tokens_details

    def response():
        reply = last(client.responses.create(input=text, max_output_tokens=2, **options))
        return (reply.response if stream else reply).usage.input_tokens_details

    counts = [ask().cached_tokens for ask in (completion, completion, chat, chat, response)]
    assert counts[0] == counts[2] == 0 and min(counts[1], *counts[3:]) >= 96


def test_the_pool_bounds_a_prompt_and_its_answer(client):
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match=f"cache of {POOL} tokens.*--max-tokens"):
            client.ask("x" * POOL, stream=stream)
    with pytest.raises(openai.BadRequestError, match=f"context of {CONTEXT}"):
        client.ask("x" * CONTEXT)
    for _ in range(2):  # the second starts on the first's pages
        reply = client.ask("x" * (POOL - 30), 100)
        assert reply.choices[0].finish_reason == "length"
        assert POOL - 16 <= reply.usage.total_tokens <= POOL


def image(url):
    return {"messages": user([{"type": "image_url", "image_url": {"url": url}}])}


def settings(**changes):
    return {"generation_config": json.dumps(changes)}


def test_a_bad_request_gets_its_reason_and_the_server_goes_on(client, plain, tmp_path):
    for body, reason in [
        ({"model": str(tmp_path)}, "pinned"),
        (image(str(client.base_url)), "opens no URL or file"),
        (image(f"{client.model}/config.json"), "opens no URL or file"),
        (image("data:image/png;base64,/../config.json"), "opens no URL or file"),
        (image("data:image/png;base64,AAAA"), "model cannot take"),
        (settings(custom_generate=str(tmp_path)), "may not set 'custom_generate'"),
        (settings(cache_salt="a"), "may not set 'cache_salt'"),
        (settings(num_beams=1000), "may not set 'num_beams'"),
        ({"generation_config": "[1]"}, "malformed"),
        ({"chat_template_kwargs": {"chat_template": "hi"}}, "may not set 'chat_template'"),
        ({"cache_salt": ""}, "cache_salt must be"),
        ({"cache_salt": 7}, "cache_salt must be"),
        ({"messages": [{"content": "Hello"}]}, "malformed.*role"),
        ({"max_tokens": 0}, "1 or more"),
        ({"temperature": -1}, "temperature"),
    ]:
        with pytest.raises(openai.BadRequestError, match=reason):
            client.ask("Hello", extra_body=body)
    with pytest.raises(openai.UnprocessableEntityError, match="colour"):
        client.ask("Hello", extra_body={"colour": "red"})
    with pytest.raises(openai.APIError, match="temperature"):
        list(client.ask("Hello", temperature=-1, stream=True))
    own = {"generation_config": client.engine.generation_config.to_json_string()}
    assert client.answer("Hello", extra_body=own) == plain("Hello")


def test_it_has_one_model_which_no_client_can_unload(client):
    assert [model.id for model in client.models.list()] == [client.model]
    for path in ("reset", "load_model", "v1/systemone", "v1/audio/transcriptions"):
        with pytest.raises(openai.NotFoundError):
            client.post(str(client.base_url.join(f"/{path}")), cast_to=object, body={})


def test_a_stop_ends_running_answers_and_stores_their_prompts(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("kvffi.transformers._server._GRACE_SECONDS", 0)
    with serving(folder, store=tmp_path) as client:
        other = Client(client.base_url, folder)  # which stays connected
        stream = other.ask(DOCUMENT[:200], POOL, "tenant", stream=True)
        next(pieces(stream))
    other.close()
    with serving(folder, store=tmp_path) as client:
        assert client.ask(DOCUMENT[:200], 1, "tenant").usage.prompt_tokens_details.cached_tokens


def test_a_hybrid_is_served_and_its_checkpoints_outlive_the_server(folder, tmp_path):
    hybrid = str(shutil.copytree(folder, tmp_path / "model"))
    model = tiny("falcon_h1", vocab_size=259, max_position_embeddings=CONTEXT)
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    model.save_pretrained(hybrid)
    plain, cached = answerer(hybrid), []
    for question in ("Why?", "How?"):
        with serving(hybrid, store=tmp_path / "store") as client:
            reply = client.ask(DOCUMENT[:140] + question, salt="mine")
        assert reply.choices[0].message.content == plain(DOCUMENT[:140] + question)
        cached.append(reply.usage.prompt_tokens_details.cached_tokens)
    assert cached == [0, 128]


def test_a_command_that_cannot_start_says_why(folder, tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, reason in [
            ([folder, "--port", str(taken.getsockname()[1])], "already in use"),
            ([folder, "--host", ""], "--host is empty"),
            ([folder, "--store-limit", "1G"], "needs --store"),
            ([folder, "--port", "0", "--kv-dtype", "q7"], "q7"),
            ([str(tmp_path), "--port", "0"], "config.json"),
        ]:
            assert main(["serve", *arguments]) == 1
            assert re.search(f"^kvffi: .*{reason}.*\n\\Z", capsys.readouterr().err, re.M)
