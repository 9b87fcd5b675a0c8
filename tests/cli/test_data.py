"""Data files as people save them."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet

from shardweave import ShardweaveError
from shardweave.cli import corpus

TEXTS = ["Café, s'il vous plaît", 'He said "no";\nthen left.']
CSV = 'id,text\n1,"Café, s\'il vous plaît"\n2,"He said ""no"";\nthen left."\n'
JSONL = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def read(folder, name, content, column=None):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [record["text"] for record in corpus.records(str(folder / name), column)]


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
        ("a.jsonl", JSONL.replace('"text"', '"Story"')),
        ("a.json", json.dumps([{"Text": text} for text in TEXTS], indent=2)),
        ("a [1].jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)),
    ],
    ids=range(6),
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
        ("a.jsonl", '{"a": "one", "b": "two"}', "line 1: cannot tell.*--column.*'a', 'b'"),
        ("a.csv", CSV + "3,one, two\n", "a.csv, line 5: 3 fields"),
        ("a.csv", CSV + '3,"open\n4,x\n', "a.csv, line 5: unexpected end"),
        ("a.csv", "This file has no header at all\n", "line 1: expected the column names"),
        ("a.parquet", "text", "Cannot open .*a.parquet as Parquet"),
    ],
)
def test_faults_name_file_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(ShardweaveError, match=message):
        read(tmp_path, name, content)


def test_the_order_depends_on_no_rank_count_and_repeats_nothing_within_an_epoch(tmp_path):
    np.arange(4 * 35, dtype="<u4").tofile(tmp_path / "tokens")
    data = corpus.Sequences(tmp_path / "tokens", length=4, batch=5, seed=1)
    epoch = [data.for_step(step, (0, 1)) for step in range(1, 7)]
    assert torch.equal(torch.cat([data.for_step(2, (index, 3)) for index in range(3)]), epoch[1])
    assert torch.cat(epoch + data.held_out((0, 1))).flatten().sort().values.tolist() == list(
        range(140)
    )
    assert not torch.equal(data.for_step(7, (0, 1)), epoch[0])
