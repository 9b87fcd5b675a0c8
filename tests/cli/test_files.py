"""Data files as people save them."""

import gzip
import json

import datasets
import pyarrow as pa
import pytest
from pyarrow import parquet

from cli.chatting import opened, turns, write_lines
from shardweave import ShardweaveError
from shardweave.cli.data.datasets import Dataset
from shardweave.cli.data.sources import Source

TEXTS = ["Café, s'il vous plaît", 'He said "no";\nthen left.']
CSV = 'id,text\n1,"Café, s\'il vous plaît"\n2,"He said ""no"";\nthen left."\n'
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def read(folder, name, content, column=None):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [each.text for each in opened(folder / name, column=column).texts()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_encodings_and_line_endings(tmp_path, encoding, ending):
    def saved(text):
        return f"\n{text}\n\n".replace("\n", ending).encode(encoding)

    assert read(tmp_path, "a.csv", saved(CSV)) == TEXTS
    assert read(tmp_path, "a.jsonl", saved(JSONL)) == TEXTS
    assert read(tmp_path, "a.txt", saved("one  \n\n  two")) == ["one\n", "  two\n"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV.replace("id,", "id;").replace(',"', ';"')),
        ("a.CSV", "Export of May,\n,\n" + CSV.replace("text", " TEXT ")),
        ("a.csv", "sep=,\n" + CSV.replace("text", "review")),
        ("a.csv", "Exported,2024-05-01\n" + CSV),
        ("a.csv", "Source,Survey\n\n" + CSV),
        ("a.jsonl", "\ufeff".join(JSONL.splitlines(keepends=True))),
        ("a.jsonl", JSONL.replace('"text"', '"Story"')),
        ("a.json", json.dumps([{"Text": text} for text in TEXTS], indent=2)),
        ("a [1].jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)),
    ],
    ids=range(9),
)
def test_other_spellings(tmp_path, name, content):
    assert read(tmp_path, name, content) == TEXTS


def test_parquet(tmp_path):
    sink = pa.BufferOutputStream()
    parquet.write_table(pa.table({"title": ["a", "b", "c"], "Story": [*TEXTS, None]}), sink)
    assert read(tmp_path, "a [1].parquet", sink.getvalue().to_pybytes(), "story") == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "one\ncafé".encode("cp1252"), "a.txt, line 2: this is not UTF-8"),
        ("a.jsonl", JSONL + '{"text": "cut', "a.jsonl, line 3: Unterminated"),
        ("a.jsonl", JSONL + '{"text": 3}', "line 3: expected text"),
        ("a.jsonl", '{"a": "one", "b": "two"}', "line 1: cannot tell.*'a', 'b'.*--column"),
        ("a.csv", CSV + "3,one, two\n", "a.csv, line 5: 3 fields"),
        ("a.csv", CSV + '3,"open\n4,x\n', "a.csv, line 5: unexpected end"),
        ("a.csv", "This file has no header at all\n", "line 1: expected the column names"),
        ("a.csv", "text,text\na,b\n", "two columns are called 'text'"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "more follows the end of the array"),
        ("a.jsonl", JSONL + '{"title": "a"}', "line 3: there is no column 'text'"),
        ("a.jsonl", "\n", "is empty"),
        ("a.json", json.dumps({"data": TEXTS}, indent=2), "an object that is spread over lines"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "Cannot read"),
        ("a.parquet", "text", "Cannot open .*a.parquet as Parquet"),
    ],
)
def test_faults_name_file_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(ShardweaveError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_wide_text_that_begins_with_no_latin_letter(tmp_path, encoding):
    text = "“Come here,” he said.\n"
    assert read(tmp_path, "a.txt", text.encode(encoding)) == [text]


def test_a_cell_that_reads_text_is_no_header(tmp_path):
    table = "id,type,message\n1,image,Look at this photo\n2,text,Hello there\n3,text,See you\n"
    assert read(tmp_path, "a.csv", table, "message") == [
        "Look at this photo",
        "Hello there",
        "See you",
    ]
    with pytest.raises(ShardweaveError, match=r"cannot tell.*'id', 'type', 'message'"):
        read(tmp_path, "a.csv", table)
    with pytest.raises(ShardweaveError, match="there is no column 'text'"):
        read(tmp_path, "a.csv", table, "text")


def test_a_column_settles_which_line_is_the_header(tmp_path):
    table = "kind,note\ntext,Hello\nimage,Look\n"
    with pytest.raises(ShardweaveError, match="line 1 or line 2 could be the header"):
        read(tmp_path, "a.csv", table)
    assert read(tmp_path, "a.csv", table, "note") == ["Hello", "Look"]
    assert read(tmp_path, "a.csv", "Source,Survey\n" + CSV, "text") == TEXTS


def test_quotes_in_tsv_hold_a_cell_together_unless_they_swallow_rows(tmp_path):
    quoted = 'id\ttext\n1\t"def f():\n\treturn 1"\n2\t"One.\nTwo."\n'
    assert read(tmp_path, "a.tsv", quoted) == ["def f():\n\treturn 1", "One.\nTwo."]
    raw = 'id\ttext\n1\t"Wait, he said.\n2\tShe left.\n3\tI said wait."\n'
    with pytest.raises(ShardweaveError, match="line 2: a quote opens here and closes in line 4"):
        read(tmp_path, "a.tsv", raw)


def test_a_line_longer_than_a_read_stays_whole(tmp_path):
    text = "é word" * 30_000
    assert read(tmp_path, "a.txt", f"{text}\nend") == [f"{text}\n", "end\n"]
    rows = [{"text": text, "score": float("nan")}] * 2
    assert read(tmp_path, "a.json", json.dumps(rows, ensure_ascii=False)) == [text] * 2


def test_an_array_is_read_item_by_item(tmp_path):
    """The fault at its end shows only once the items before it have come."""
    (tmp_path / "a.json").write_text(json.dumps([{"text": "word " * 100}] * 2000)[:-1])
    texts = opened(tmp_path / "a.json").texts()
    assert next(texts).text.startswith("word")
    with pytest.raises(ShardweaveError, match="item 2001: Unterminated list"):
        list(texts)


def test_folders_and_globs_are_read_in_the_order_of_their_names(tmp_path):
    folder = tmp_path / "data [1]"
    for name in (
        "b/c.jsonl",
        "a.jsonl",
        ".hidden.jsonl",
        "dataset_info.json",
        "run/tokens.bin",
        "run/metrics.jsonl",
    ):
        write_lines(folder / name, [{"text": name}])
    (folder / "README.md").write_text("About")
    (folder / "empty.jsonl").touch()
    assert [each.text for each in opened(folder).texts()] == ["a.jsonl", "b/c.jsonl"]
    assert [each.text for each in opened(tmp_path / "*/b/*.jsonl").texts()] == ["b/c.jsonl"]


def test_each_of_several_plain_files_is_a_document(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(name)
    assert list(opened(tmp_path).texts()) == [
        ("a\n", False),
        ("", True),
        ("b\n", False),
        ("", True),
    ]


def test_a_folder_that_datasets_has_saved(tmp_path):
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path)
    assert [each.text for each in opened(tmp_path).texts()] == TEXTS


@pytest.mark.parametrize(
    ("other", "row", "message"),
    [
        (
            "test.jsonl",
            {"text": "b"},
            r"to train on \(train.jsonl\) and data to evaluate on \(test",
        ),
        ("notes.txt", "b", "several kinds"),
        ("train-2.jsonl", {"prompt": "a", "completion": "b"}, "holds conversations, but .* text"),
    ],
)
def test_a_mixed_folder_is_refused(tmp_path, other, row, message):
    write_lines(tmp_path / "train.jsonl", [{"text": "a"}])
    write_lines(tmp_path / other, [row])
    with pytest.raises(ShardweaveError, match=message):
        opened(tmp_path)


def test_the_hub_is_asked_for_the_subset_and_the_split(tmp_path, monkeypatch):
    """`datasets` reads a local folder as it does a repository."""
    card = "configs:\n- config_name: small\n  data_files:\n  - split: test_sft\n    path: a.jsonl"
    (tmp_path / "README.md").write_text(f"---\n{card}\n---\n")
    write_lines(tmp_path / "a.jsonl", [{"prompt": "Hi", "messages": turns("Hi", "Hello")}])
    load, folders = datasets.load_dataset, {"owner/set-1.0": str(tmp_path)}
    monkeypatch.setattr(
        datasets, "load_dataset", lambda name, *a, **k: load(folders[name], *a, **k)
    )
    source = Source("owner/set-1.0", subset="small", split="test_sft")
    assert [each.messages for each in Dataset(source).conversations()] == [turns("Hi", "Hello")]
    with pytest.raises(ShardweaveError, match=r"(?s)test_sft.*--split"):
        Dataset(source._replace(split=None))
