"""A hundred sampled answers to schemas, undisturbed and through kills, and one to a schema of Pydantic's."""

import enum
import json
import queue
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pydantic
from examples import MODEL


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def text(length):
    return {"type": "string", "maxLength": length}


TREE = record(
    name=text(12), children={"type": "array", "items": {"$ref": "#/$defs/leaf"}, "minItems": 1, "maxItems": 3}
)
SCHEMAS = {
    "a person": record(name=text(30), age={"type": "integer", "minimum": 0, "maximum": 120}, alive={"type": "boolean"}),
    "an event": record(title=text(40), day={"type": "string", "format": "date"}, kind={"enum": ["work", "fête", None]}),
    "a product": record(
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"},
        tags={"type": "array", "items": text(10), "maxItems": 3},
    ),
    "a family": {**TREE, "$defs": {"leaf": {"anyOf": [record(name=text(12)), {"type": "null"}]}}},
}
CASES = [(subject, seed) for subject in SCHEMAS for seed in range(25)]


def answer(server, subject, seed, on_second_event):
    events = []
    for chunk in server.client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": f"Describe {subject} in JSON."}],
        response_format={"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMAS[subject]}},
        seed=seed,
        max_tokens=400,
        stream=True,
    ):
        events.append((chunk.choices[0].delta.content, chunk.choices[0].finish_reason))
        if len(events) == 2:
            on_second_event()
    return events


def test_a_hundred_answers_validate_and_kills_inside_them_change_no_byte(server):
    with ThreadPoolExecutor(10) as pool:
        expected = list(pool.map(lambda case: answer(server, *case, lambda: None), CASES))
        for (subject, _), events in zip(CASES, expected, strict=True):
            assert events[-1][1] == "stop"
            value = json.loads("".join(content or "" for content, _ in events))
            jsonschema.validate(value, SCHEMAS[subject], format_checker=jsonschema.FormatChecker())

        # An answer may be over before a kill comes, so there are further rounds until enough have been hit.
        inside = 0
        for sent in range(0, 10 * len(CASES), 10):
            if sent >= len(CASES) and inside >= 100:
                break
            first = sent % len(CASES)
            begun = queue.Queue()
            answers = [
                pool.submit(answer, server, *case, lambda begun=begun: begun.put(1))
                for case in CASES[first : first + 10]
            ]
            for _ in answers:
                begun.get(timeout=300)
            for role in ["executor", "gateway"][:: 1 if first % 20 else -1]:
                inside += sum(not each.done() for each in answers)
                server.kill(role)
            assert [each.result() for each in answers] == expected[first : first + 10]
    print(f"{inside} times, an answer was under way at a kill")
    assert inside >= 100


def test_pydantic_reads_back_its_sets_uuids_and_enum_keys(server):
    class Side(enum.Enum):
        LEFT, RIGHT = "left", "right"

    class Door(pydantic.BaseModel, extra="forbid"):
        id: pydantic.UUID4
        sides: pydantic.conset(Side, max_length=2)
        locked: dict[Side, bool]

    schema = Door.model_json_schema()
    assert all(keyword in json.dumps(schema) for keyword in ["uuid4", "uniqueItems", "propertyNames"])
    reply = server.client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": "Describe a door in JSON."}],
        extra_body={"structured_outputs": {"json": schema}},
        temperature=0,
    )
    assert Door.model_validate_json(reply.choices[0].message.content).id.version == 4
