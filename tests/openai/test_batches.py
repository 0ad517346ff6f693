"""Files and batches through the official client."""

import json
import time

import openai
import pytest
from examples import CAPITAL, MODEL

URL = "/v1/chat/completions"


def run_batch(client, lines, **options):
    """Returns the input file, and the batch once it has ended."""
    content = "\n".join(json.dumps(line) for line in lines).encode()
    expiry = {"anchor": "created_at", "seconds": 7200}
    file = client.files.create(file=("é.jsonl", content), purpose="batch", expires_after=expiry)
    batch = client.batches.create(input_file_id=file.id, endpoint=URL, completion_window="24h", **options)
    deadline = time.monotonic() + 300
    while batch.status in ("validating", "in_progress"):
        assert time.monotonic() < deadline, "the batch never ended"
        time.sleep(0.02)
        batch = client.batches.retrieve(batch.id)
    return file, batch


def line(custom_id, **body):
    return {"custom_id": custom_id, "method": "POST", "url": URL, "body": {"model": MODEL, "messages": CAPITAL, **body}}


def test_a_batch_from_its_upload_to_its_deletion(server):
    client = server.client
    file, batch = run_batch(client, [line("good", temperature=0), line("bad", temperature=9)], metadata={"a": "b"})
    file, batch = (type(each).model_validate(each.to_dict()) for each in (file, batch))
    assert (file.filename, file.expires_at - file.created_at) == ("é.jsonl", 7200)
    assert (batch.status, batch.metadata) == ("completed", {"a": "b"})
    assert batch.request_counts.to_dict() == {"total": 2, "completed": 1, "failed": 1}

    good, bad = (client.files.content(each).json() for each in (batch.output_file_id, batch.error_file_id))
    assert good["response"]["body"]["choices"][0]["message"]["content"] == "The capital of France is Paris."
    assert (bad["custom_id"], bad["response"]["status_code"], bad["error"]["line"]) == ("bad", 400, 2)

    assert batch.id in [each.id for each in client.batches.list(limit=1)]
    assert {file.id, batch.output_file_id, batch.error_file_id} <= {each.id for each in client.files.list(limit=1)}
    with pytest.raises(openai.ConflictError):
        client.batches.cancel(batch.id)
    assert client.files.delete(file.id).deleted
    with pytest.raises(openai.NotFoundError):
        client.files.retrieve(file.id)
