import json

import pytest

from vllm_kvslice.errors import UserError
from vllm_kvslice.evaluation import problems

ROWS = [
    {"question": "Zoë has 2\u2028pears.", "answer": "1 + 1\n#### 2"},
    {"question": "And now?", "answer": "#### 1,000"},
]
TEXT = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
GOOD = json.dumps(ROWS[1]).encode()


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        ("\n" + TEXT.replace("\n", "\n  \n").rstrip()).encode(),
        TEXT.replace('"}', ' \\n", "id": 1}').encode(),
    ],
)
def test_reads_files_as_people_save_them(data, tmp_path):
    (tmp_path / "test.jsonl").write_bytes(data)
    assert problems.read(tmp_path / "test.jsonl") == ROWS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\n", "is empty"),
        (TEXT.replace("\u2028", "").encode("cp1252"), "save it as UTF-8"),
        (GOOD + b"\n{", "line 2: it is not valid JSON"),
        (b"[" + GOOD + b"]", "line 1: it is not a JSON object"),
        (b"[\n" + GOOD + b"\n]", "is a JSON array"),
        (b"question,answer\n", "looks like CSV"),
        (b'{"question": "q", "answer": 2}', 'text under "answer"'),
        (b'{"question": "q", "answer": "2"}', 'must end with "#### "'),
    ],
)
def test_names_what_is_wrong(data, message, tmp_path):
    (tmp_path / "test.jsonl").write_bytes(data)
    with pytest.raises(UserError, match=message):
        problems.read(tmp_path / "test.jsonl")


def read_answer(answer, folder):
    (folder / "test.jsonl").write_bytes(
        GOOD + b"\n" + json.dumps(ROWS[1] | {"answer": answer}).encode()
    )
    return problems.read(folder / "test.jsonl")[1]["answer"]


@pytest.mark.parametrize(
    ("number", "endings"),
    [
        (
            "18",
            [
                "  18",
                "18",
                "\t18",
                "\u00a018",
                "\n18",
                " $18",
                " 18.",
                " +18",
                " 18.000",
                " 18.00\r\n",
            ],
        ),
        ("-1,250.5", [" -1,250.5", " \u22121,250.5", " -$1,250.5"]),
        ("0.5", [" .5"]),
    ],
)
def test_the_number_gets_the_spelling_that_can_score(number, endings, tmp_path):
    for ending in endings:
        assert read_answer(f"So\n####{ending}", tmp_path) == f"So\n#### {number}"


@pytest.mark.parametrize(
    "ending",
    ["18 dollars", "three", "18\nThat is all.", "", "1/2", "1,5", "1 000", "50%", "1e3", "\uff11"],
)
def test_an_answer_that_could_never_score_is_refused_with_its_line(ending, tmp_path):
    with pytest.raises(UserError, match=r"line 2: the answer must end with .*, not with '####"):
        read_answer(f"So\n#### {ending}", tmp_path)


def test_names_a_missing_split(tmp_path):
    (tmp_path / "test.jsonl").write_bytes(GOOD)
    with pytest.raises(UserError, match=r"train\.jsonl is missing"):
        problems.read_splits(tmp_path)
