"""BFCL's files and its rules for matching calls, on a few cases that were written for these tests."""

import json
import shutil

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import DATA

from tunefork.bench.quality.bfcl import read_cases
from tunefork.bench.quality.calling import fault
from tunefork.errors import RequestError

HARBOUR = DATA / "bfcl" / "harbour.json"
CASES = {case.id: case for case in read_cases(HARBOUR)}
ADA, BO = {"name": "ada", "age": 31}, {"name": "Bo", "age": 40}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "dict", "array", "Ada"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "name", "items"]), inner),
    max_leaves=4,
)


def tide(port, **others):
    return "harbour_tide", {"port": port, **others}


def moor(berths, **boat):
    return "moor", {"berths": berths, "boat": boat}


@pytest.mark.parametrize(
    ("case", "calls", "expected"),
    [
        ("simple_python_0", [tide("st ives", hours=2)], None),
        ("simple_python_0", [tide("SAINT-IVES", hours=2.0, metric=True)], None),
        ("simple_python_0", [tide("St. Ives", hours="2")], "hours is wrong"),
        ("simple_python_0", [tide("St. Ives", hours=2, metric=1)], "metric is wrong"),
        ("simple_python_0", [tide("Ives", hours=2)], "port is wrong"),
        ("simple_python_0", [tide("St. Ives")], "hours is missing"),
        ("simple_python_0", [tide("St. Ives", hours=2, moon="full")], "moon is not expected"),
        ("simple_python_0", [("harbour_tide", "{")], "the arguments are not a JSON object"),
        ("simple_python_0", [], "0 calls, not 1"),
        ("multiple_0", [moor([4, 5], name="The Petrel")], None),
        ("multiple_0", [moor([5, 4], name="Petrel")], "berths is wrong"),
        ("multiple_0", [moor([4.0, 5.0], name="Petrel")], "berths is wrong"),
        ("multiple_0", [moor([4, 5], name="Petrel", flag="Irish")], "boat is wrong"),
        ("multiple_0", [moor([4, 5], name="Petrel", masts=2)], "boat is wrong"),
        ("multiple_0", [moor([4, 5])], "boat is wrong"),
        ("multiple_0", [tide("Petrel")], "no call of moor"),
        ("parallel_0", [tide("Cork"), tide("Brest", hours=0)], None),
        ("parallel_0", [tide("Brest"), tide("Brest")], "port is wrong"),
        ("simple_python_1", [("sign_on", {"people": [ADA, BO], "watches": []})], None),
        ("simple_python_1", [("sign_on", {"people": [BO, ADA]})], "people is wrong"),
        ("simple_python_1", [("sign_on", {"people": [ADA]})], "people is wrong"),
        ("simple_python_2", [moor("free_berths", name="Tern")], None),
        ("simple_python_2", [moor("Free berths", name="Tern")], "berths is wrong"),
        ("irrelevance_0", [], None),
        ("irrelevance_0", [tide("Nantucket")], "1 calls, not 0"),
        ("live_relevance_0-0-0", [tide("Tenby")], None),
        ("live_relevance_0-0-0", [], "no call"),
    ],
)
def test_calls_are_matched_by_the_rules(case, calls, expected):
    assert fault(CASES[case], calls) == expected


def test_functions_become_tools_with_valid_schemas():
    for tool in (tool["function"] for case in CASES.values() for tool in case.tools):
        jsonschema.Draft202012Validator.check_schema(tool["parameters"])
        assert tool["name"].isidentifier()


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return shutil.copytree(HARBOUR.parent, tmp_path_factory.mktemp("cases") / "bfcl") / HARBOUR.name


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_other_editors_are_the_same(copy, encoding):
    copy.write_text(f"# mine\n\n{HARBOUR.read_text()}", encoding, newline="\r\n")
    assert read_cases(copy) == list(CASES.values())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"multiple_0"', "multiple_0", "line 2: not JSON"),
        ('"parallel_0"', '"parallel_9"', "line 3: .* has no answer for 'parallel_9'"),
        ("simple_python_1", "simple_java_1", "line 4: .* not a single-turn case with Python's types"),
        ('"question"', '"prompt"', "line 1: .* it lacks 'question'"),
        ("sign_on", "hire", "line 4: .* calls 'sign_on', which the case does not offer"),
    ],
)
def test_mistakes_are_reported_with_their_line(copy, old, new, message):
    copy.write_text(HARBOUR.read_text().replace(old, new))
    with pytest.raises(RequestError, match=message):
        read_cases(copy)


@settings(max_examples=60)
@given(st.data(), JSON, JSON)
def test_any_change_to_a_case_is_refused_or_judged(copy, data, change, value):
    holder = entry = json.loads(HARBOUR.read_text().splitlines()[3])
    while True:
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
        if not isinstance(holder[key], dict | list) or not data.draw(st.integers(0, 5)):
            break
        holder = holder[key]
    holder[key] = change
    copy.write_text(json.dumps(entry))
    try:
        (case,) = read_cases(copy)
    except RequestError as error:
        assert "line 1" in str(error)
    else:
        assert fault(case, [("sign_on", {"people": value})])
