"""The HTTP API of `lightning serve`, through the `openai` package."""

import http.client
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import generated
import numpy as np
import openai
import pytest
import requests
from helpers import read_code_blocks, read_jsonl
from mirror_server import MirrorServer
from openai.types.chat import ChatCompletion
from PIL import Image
from serving import API_KEY, create_image_part, create_messages, run_server

import dci_lightning
from dci_lightning.inference import api


@pytest.fixture(scope="module")
def predictor(trained):
    return dci_lightning.load(trained / "best.ckpt")


@pytest.fixture(scope="module")
def url(predictor, tmp_path_factory):
    with run_server(predictor, tmp_path_factory.mktemp("uploads")) as url:
        yield url


@pytest.fixture
def complete(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield lambda messages, **options: client.chat.completions.create(model="any", messages=messages, **options)


@pytest.fixture
def example(trained):
    return read_jsonl(trained / "predictions.jsonl")[0]


@pytest.fixture
def messages(example):
    return create_messages(example["question"], example["image"])


def test_health_and_models(url):
    assert requests.get(f"{url}/health").json() == {"status": "ok"}
    assert [model.id for model in openai.OpenAI(base_url=f"{url}/v1", api_key="unused").models.list()] == ["phantom"]


def test_completion_agrees_with_test(complete, messages, example):
    completion = complete([{"role": "system", "content": "Be brief."}, *messages], temperature=0, max_tokens=16, n=1)
    ChatCompletion.model_validate(completion.to_dict())
    assert completion.choices[0].message.content == completion.answer == example["prediction"]
    assert (completion.confidence, completion.abstained) == (pytest.approx(example["confidence"], abs=1e-4), False)


def test_documented_client_gets_an_answer(url, example, capsys):
    (code,) = (code for code in read_code_blocks("asking.md", "python") if "OpenAI" in code)
    shutil.copy(example["image"], "chest.jpg")
    exec(code.replace("http://127.0.0.1:7860", url).replace("Is the heart enlarged?", example["question"]), {})
    assert capsys.readouterr().out.split()[0] == example["prediction"]


def test_stream_has_the_same_answer(complete, messages, example):
    *chunks, last = complete(messages, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == example["prediction"]
    assert chunks[-1].choices[0].finish_reason == "stop" and last.usage and last.confidence > 0


def test_follow_up_question_is_about_the_earlier_dicom_image(complete, example, tmp_path):
    path = generated.save_image_variant(tmp_path, np.asarray(Image.open(example["image"])), "plain.dcm")
    turns = [{"role": "assistant", "content": None}, {"role": "user", "content": example["question"]}]
    assert complete(create_messages("Why?", path) + turns).answer == example["prediction"]


def test_multiple_choice_prompt_gets_a_letter(complete, example):
    other = example["alternatives"][0]["answer"]
    prompt = f"Question: {example['question']}\nA. {other}\nB. {example['prediction']}\nAnswer with the letter."
    completion = complete(create_messages(prompt, example["image"]))
    assert (completion.choices[0].message.content, completion.answer) == ("B", example["prediction"])


def test_abstention_has_empty_content(complete, example):
    completion = complete(create_messages("Is there a pacemaker?", example["image"]))
    message = completion.choices[0].message
    assert (message.content, completion.abstained) == ("", True) and "'pacemaker'" in message.refusal


def test_several_images_keep_their_order(complete, predictor, example, monkeypatch):
    with pytest.raises(openai.BadRequestError, match="one image for each question"):
        complete(create_messages("Why?", example["image"], example["image"]))
    answer, sizes = predictor.ask(example["image"], example["question"]), []
    monkeypatch.setattr(predictor.model, "takes_several_images", True)
    monkeypatch.setattr(predictor.model, "summary", replace(predictor.model.summary, image_counts=[2]))
    monkeypatch.setattr(predictor, "ask", lambda images, *_: sizes.extend(image.width for image in images) or answer)
    for width in (9, 7):
        Image.new("L", (width, 8)).save(f"{width}.png")
    complete(create_messages("Why?", "9.png", "7.png"))
    assert sizes == [9, 7]


def test_concurrent_clients_get_their_own_answers(complete, trained):
    lines = read_jsonl(trained / "predictions.jsonl")[::5][:32]
    with ThreadPoolExecutor(8) as pool:
        completions = list(pool.map(lambda line: complete(create_messages(line["question"], line["image"])), lines))
    expected = [0 if line["abstained"] else line["confidence"] for line in lines]
    assert [completion.confidence for completion in completions] == pytest.approx(expected, abs=1e-4)


def test_health_responds_while_the_model_is_busy(url, complete, messages, predictor, monkeypatch):
    barrier, ask = threading.Barrier(2, timeout=60), predictor.ask
    monkeypatch.setattr(predictor, "ask", lambda *args: (barrier.wait(), barrier.wait(), ask(*args))[-1])
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(complete, messages)
        barrier.wait()
        assert requests.get(f"{url}/health").ok
        barrier.wait()
    assert future.result().answer


def test_other_urls_are_never_fetched(complete, example):
    with MirrorServer({"/scan.png": Path(example["image"]).read_bytes()}) as server:
        connections = []
        server.verify_request = lambda *args: connections.append(args)
        for address in (f"{server.url}/scan.png", Path(example["image"]).as_uri(), example["image"]):
            with pytest.raises(openai.BadRequestError, match="must be a data URL"):
                complete([{"role": "user", "content": [create_image_part(address)]}])
    assert connections == []


def create_body(*parts, **fields):
    return json.dumps({"messages": [{"role": "user", "content": parts}], **fields})


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{", "Invalid JSON"),
        ("[]", "object"),
        ("{}", "messages: Field required"),
        ('{"messages": []}', "role user"),
        (create_body({"type": "text", "text": "Why?"}), "no image"),
        (create_body({"type": "input_audio"}), "messages.0.content.0"),
        (create_body(n=2), "n: "),
        (create_body(response_format={"type": "json_object"}), "response_format"),
        (create_body(create_image_part("data:image/png;base64,é?")), "invalid base64"),
        (create_body(create_image_part("data:image/png;base64,AAAA")), "image 1 is not an image"),
    ],
)
def test_bad_request_gets_a_json_error(url, body, expected):
    response = requests.post(f"{url}/v1/chat/completions", body)
    assert response.status_code == 400 and expected in response.json()["error"]["message"]


def test_other_failures_get_a_json_error(url, complete, messages, predictor, monkeypatch):
    for path, code in (("embeddings", "not_found"), ("chat/completions", "method_not_allowed")):
        assert requests.get(f"{url}/v1/{path}").json()["error"]["code"] == code
    monkeypatch.setattr(predictor, "ask", None)
    with pytest.raises(openai.InternalServerError) as error:
        complete(messages)
    assert error.value.type == "server_error"


@pytest.mark.parametrize(("byte_count", "status"), [(api.MAX_BODY_BYTES + 1, 413), (1, 408)])
def test_request_is_refused_without_its_body(url, byte_count, status, monkeypatch):
    monkeypatch.setattr(api, "BODY_TIMEOUT_SECONDS", 0.01)
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    connection.request("POST", "/v1/chat/completions", headers={"Content-Length": byte_count})
    response = connection.getresponse()
    assert response.status == status and json.load(response)["error"]["message"]
    connection.close()


def test_chunked_body_has_the_same_limit(url, monkeypatch):
    monkeypatch.setattr(api, "MAX_BODY_BYTES", 100)
    response = requests.post(f"{url}/v1/chat/completions", iter([b" " * 60] * 2))
    assert response.json()["error"]["code"] == "content_too_large"


@pytest.mark.parametrize("path", ["/config", "/v1/models"])
@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1", "Origin": "http://[::1]:1"}, 200),
        ({"Host": "localhost.invalid"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
    ],
)
def test_other_hosts_and_origins_are_refused(url, path, headers, status):
    assert requests.get(url + path, headers=headers).status_code == status


@pytest.mark.parametrize(("destination", "status"), [("document", 200), ("iframe", 403)])
def test_another_site_may_link_to_the_page_but_not_embed_it(url, destination, status):
    headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": destination}
    assert requests.get(url, headers=headers).status_code == status


def test_api_key_guards_the_api_and_the_page(predictor, tmp_path):
    with run_server(predictor, tmp_path, API_KEY) as url:
        assert openai.OpenAI(base_url=f"{url}/v1", api_key=API_KEY).models.list().data
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=f"{url}/v1", api_key=API_KEY[:-1]).models.list()
        for path in ("/", "/config", "/gradio_api/upload", "/v1/models"):
            for value in (None, "Bearer é", "Basic é", API_KEY):
                assert requests.get(url + path, headers={"Authorization": value}).status_code == 401
        assert requests.get(url, auth=("anyone", API_KEY), headers={"Host": "server.invalid"}).ok
        assert requests.get(url, auth=("anyone", API_KEY), headers={"Origin": "null"}).status_code == 403
        assert requests.get(f"{url}/health").ok
