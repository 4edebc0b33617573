"""Parquet, CSV and JSON Lines, through the public interface."""

import datetime
import decimal
import gzip
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import shardmill
from shardmill.cli.commands import inspect, verify
from shardmill.core.errors import ShardmillError
from shardmill.core.tuning import TUNING
from shardmill.input_formats.discovery import stat_input
from shardmill.input_formats.options import TableOptions
from shardmill.input_formats.tables.batches import iterate_record_batches
from tests.input_formats.reading import assert_equal, assert_regions_equal, convert_samples
from tests.reference import convert

NAN = float("nan")
LARGE = 2**53 + 1
PLAIN = "id,name,age,weight\n007,Zoë,34,61.5\n012,Ann,51,1080.25\n"
EXPECTED = {
    "id": [b"007", b"012"],
    "name": ["Zoë".encode(), b"Ann"],
    "age": [34, 51],
    "weight": [61.5, 1080.25],
}


def write_file(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def assert_columns(path, expected, **keys):
    """Compares the `repr`, in which 1 differs from 1.0 and NaN equals NaN."""
    columns = convert_samples(path, **keys)
    actual = {name: [value.tolist() for value in values] for name, values in columns.items()}
    assert repr(sorted(actual.items())) == repr(sorted(expected.items()))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(TUNING, "text_block_bytes", 64)
    monkeypatch.setattr(TUNING, "partition_bytes", 1 << 10)


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r").rstrip(),
        PLAIN.replace(",", "\t").encode("utf-16"),
        PLAIN.replace(",", "|"),
        PLAIN.replace(",", ", ").replace("Ann", '"Ann"'),
        "sep=;\n" + PLAIN.replace(",", ";").replace(".", ",").replace("1080", "1.080"),
        PLAIN.replace("1080.25", '"1,080.25"'),
        "Patients, 2024\n\n" + PLAIN,
        "Patients,,,\nExported,2024-01-01,,\n,,,\n" + PLAIN + ",,,\n \n\n",
        PLAIN.replace("\n", ",\n"),
        gzip.compress(PLAIN.encode()),
    ],
)
def test_forms_of_one_table_give_equal_samples(tmp_path, content):
    assert_columns(write_file(tmp_path / "a.csv", content), EXPECTED)


@pytest.mark.parametrize(
    ("content", "keys", "expected"),
    [
        ("a,b\n1,NA\n,x\n", {}, {"a": [1.0, NAN], "b": [b"NA", b"x"]}),
        ("a,b\nTrue,\nFALSE,\n", {}, {"a": [True, False], "b": [NAN, NAN]}),
        (f"a,b\n{LARGE},1\n,2\n", {}, {"a": [LARGE, -(2**63)], "b": [1, 2]}),
        (f"a\n{2**64}\n1\n", {}, {"a": [b"%d" % 2**64, b"1"]}),
        (f"a\n{LARGE}\n0.5\n", {}, {"a": [b"%d" % LARGE, b"0.5"]}),
        ('a\n1\n""\n\n \n3\n', {}, {"a": [1.0, NAN, 3.0]}),
        ("a,True\nb,False\n", {}, {"column_0": [b"a", b"b"], "column_1": [True, False]}),
        ("False,True\n3,4\n", {}, {"False": [3], "True": [4]}),
        ("inf,5\n2.5,3\n", {}, {"column_0": [np.inf, 2.5], "column_1": [5, 3]}),
        ("file,mask1\na1.png,mask2\n", {}, {"file": [b"a1.png"], "mask1": [b"mask2"]}),
        ("a\n120 130\n", {}, {"a": [b"120 130"]}),
        ("a\n0x10\n0x11\n", {}, {"a": [b"0x10", b"0x11"]}),
        (",x/y\n0,+2\n1,\u22123\n", {}, {"column_0": [0, 1], "x/y": [2, -3]}),
        ("v,v/max\n1,2\n", {}, {"v": [1], "v_max": [2]}),
        ("a1.jpg,3\na2.jpg,1\n", {}, {"column_0": [b"a1.jpg", b"a2.jpg"], "column_1": [3, 1]}),
        ("1,2\n3,4\n", {"column_names": "a,b"}, {"a": [1, 3], "b": [2, 4]}),
        ("x,y\n3,4\n", {"column_names": "a,b"}, {"a": [3], "b": [4]}),
        ("2019,2020\n3,4\n", {"header_row": 1}, {"2019": [3], "2020": [4]}),
        ("a;b\n1,234;1\n", {"decimal_mark": ","}, {"a": [1.234], "b": [1]}),
        ("a;b\n1.234;0,5\n", {}, {"a": [1234.0], "b": [0.5]}),
        ("a\n1.50\n", {"column_types": {"a": "string"}}, {"a": [b"1.50"]}),
        ("a\né\n".encode("cp1252"), {"text_encoding": "cp1252"}, {"a": ["é".encode()]}),
        ('a|b\n1|"Hi\n2|"No," he said\n', {}, {"a": [1, 2], "b": [b'"Hi', b'"No," he said']}),
        ('a,b\n1,5" disk\n2,"x ""y"""\n', {}, {"a": [1, 2], "b": [b'5" disk', b'x "y"']}),
    ],
)
def test_csv_values(tmp_path, content, keys, expected):
    assert_columns(write_file(tmp_path / "a.csv", content), expected, **keys)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "a;b\n1,234;1\n", "1,234.*decimal_mark"),
        ("a.csv", "a;b\n1.234;1\n", "1.234.*decimal_mark"),
        ("a.csv", 'a,b\n"1,2",1.234\n"3,4",2.345\n', "1.234.*decimal_mark"),
        ("a.csv", "2019,2020\n3,4\n", "header_row"),
        ("a.csv", "x\n1,5\n2,5\n", "header_row"),
        ("a.csv", "cat.png,1\ndog2.png,0\ndog3.png,1\n", "cat.png.*header_row"),
        ("a.csv", ",column_0\n0,5\n", "'column_0'.*column_names"),
        ("a.csv", "a,b;c\n1,2;3\n", "delimiter"),
        ("a.csv", "a,a\n1,2\n", "several columns are named 'a'"),
        ("a.csv", "a,b\n1,2\n3,4\n5,6\n7", "'7' has 1 cells"),
        ("a.csv", 'a,b\n1,"x\n2,y\n', "unclosed quote"),
        ("a.csv", "a\nkg\n1.5\n2.5\n", "'kg' among numbers"),
        ("a.csv", "a\né\n".encode("cp1252"), "text_encoding"),
        ("a.csv", "", "no rows"),
        ("a.csv.gz", gzip.compress(PLAIN.encode())[:-9], "truncated"),
        ("a.jsonl", '{"a": 1}\n{"a": "x"}\n', "changed from number to string"),
        ("a.jsonl", '{"a": 1}\n{"a": ', "JSON"),
        ("a.jsonl", f'{{"a": {2**64 + 1}}}\n', "neither int64 nor float64"),
        ("a.jsonl", f'{{"a": {LARGE}}}\n{{"a": 0.5}}\n', "neither int64 nor float64"),
        ("a.parquet", "PAR1\x15", "Parquet"),
    ],
)
def test_ambiguous_or_damaged_table_names_the_cause(tmp_path, name, content, message):
    with pytest.raises(ShardmillError, match=message):
        convert_samples(write_file(tmp_path / name, content))


@pytest.mark.usefixtures("small_blocks")
def test_last_block_decides_the_types_of_all(tmp_path):
    rows = [{"id": str(n), "x": n, "n": n, "text": f'a,\n"{n}"'} for n in range(300)]
    rows.append({"id": "007", "x": 0.5, "text": ""})
    expected = {
        "id": [row["id"].encode() for row in rows],
        "x": [float(row["x"]) for row in rows],
        "n": [float(row.get("n", NAN)) for row in rows],
        "text": [row["text"].encode() for row in rows],
    }
    pd.DataFrame(rows, dtype=object).to_csv(tmp_path / "a.csv", index=False)
    write_file(tmp_path / "a.jsonl", "\n".join(map(json.dumps, rows)))
    for name in ("a.csv", "a.jsonl"):
        assert_columns(tmp_path / name, expected)
        assert_regions_equal(tmp_path / name, "x", np.array(expected["x"]))


def test_rows_of_empty_cells_are_noted(tmp_path):
    manifest = convert(tmp_path / "out", str(write_file(tmp_path / "a.csv", "a,b\n1,2\n,\n3,4\n")))
    assert manifest.written == 2
    assert "left out the rows of a table whose cells are all empty" in manifest.notes


@pytest.mark.usefixtures("small_blocks")
def test_json_null_line_at_block_start_is_a_row_of_nulls(tmp_path):
    path = write_file(tmp_path / "a.jsonl", "null\n" * 20 + '{"a": 1}\n')
    assert_columns(path, {"a": [NAN] * 20 + [1.0]})


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("first_list", "expected"), [([{"x": 1}], [[NAN]] * 40 + [[2.0]]), ([], [[]] * 40 + [[2]])]
)
def test_json_list_field_that_earlier_blocks_lack(tmp_path, first_list, expected):
    lines = [json.dumps({"a": first_list})] * 40 + [json.dumps({"a": [{"y": 2}]}).ljust(63)]
    path = write_file(tmp_path / "a.jsonl", "\n".join(lines))
    assert_columns(path, {"a/y": expected}, features="a/y")


def test_files_share_the_widest_type(tmp_path):
    write_file(tmp_path / "1.csv", "id,x\n12,1\n")
    write_file(tmp_path / "2.csv", "id,x\n007,0.5\n")
    write_file(tmp_path / "README.md", "Notes")
    assert_columns(tmp_path, {"id": [b"12", b"007"], "x": [1.0, 0.5]})


def test_append_keeps_the_types(tmp_path):
    write_file(tmp_path / "1.csv", "id,x\n007,0.5\n")
    convert(tmp_path / "out", f"{tmp_path}/*.csv")
    write_file(tmp_path / "2.csv", "id,x\n12,1\n")
    convert(tmp_path / "out", f"{tmp_path}/*.csv", append=True)
    assert shardmill.open(tmp_path / "out")[1] == {"id": b"12", "x": 1.0}
    assert verify.main([str(tmp_path / "out"), "--source"]) == 0


def test_damaged_table_among_tables_is_invalid(tmp_path):
    write_file(tmp_path / "1.csv", PLAIN)
    write_file(tmp_path / "2.csv", PLAIN + "1,2\n")
    manifest = convert(tmp_path / "out", f"{tmp_path}/*.csv", max_invalid=1)
    assert (manifest.written, manifest.invalid) == (2, {"unreadable file": 1})


def test_table_beside_images_is_left_out(tmp_path):
    Image.new("L", (2, 2)).save(tmp_path / "a.png")
    write_file(tmp_path / "labels.csv", PLAIN)
    manifest = convert(tmp_path / "out", f"{tmp_path}/*.*")
    assert list(manifest.features) == ["image"]
    assert "left out .csv files, which are tables beside other inputs" in manifest.notes


def test_delimiter_makes_any_file_a_table(tmp_path):
    path = write_file(tmp_path / "a.dat", " t   v\n 1  0.5 \n10  1.5\n")
    assert_columns(path, {"t": [1, 10], "v": [0.5, 1.5]}, delimiter="space")


def test_table_as_companion_gives_its_columns(tmp_path):
    for name, rows in {"a": "1\n2\n", "b": "0.5\n"}.items():
        np.save(tmp_path / f"{name}.npy", 1)
        write_file(tmp_path / f"{name}.csv", f"x\n{rows}")
    features = {"boxes": {"file": "{stem}.csv"}}
    expected = {"boxes/x": [[1.0, 2.0], [0.5]]}
    assert_columns(tmp_path / "*.npy", expected, sample="file", features=features)


def test_parquet_types(tmp_path):
    columns = {
        "small": pa.array([1, 2], pa.uint8()),
        "nullable": pa.array([None, 2], pa.int32()),
        "large": [LARGE, None],
        "flag": [True, False],
        "category": pa.array(["a", None]).dictionary_encode(),
        "image": [{"bytes": b"\0\xff", "size": 2}, None],
        "vector": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
        "boxes": [[[1, 2], [3]], []],
        "objects": [[{"name": "a"}, {"name": "b"}], None],
        "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
        "price": [decimal.Decimal("0.30"), None],
        "exact": [decimal.Decimal("1234567890.123456789"), None],
        "day": [datetime.date(1970, 1, 3), None],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=1)
    expected = {
        "small": [1, 2],
        "nullable": [NAN, 2.0],
        "large": [LARGE, -(2**63)],
        "flag": [True, False],
        "category": [b"a", b""],
        "image/bytes": [b"\0\xff", b""],
        "image/size": [2.0, NAN],
        "vector": [[1.0, 2.0], [3.0, 4.0]],
        "boxes/values": [[1, 2, 3], []],
        "boxes/row_lengths": [[2, 1], []],
        "objects/name": [[b"a", b"b"], []],
        "map/key": [[b"k"], []],
        "map/value": [[1], []],
        "price": [0.3, NAN],
        "exact": [b"1234567890.123456789", b""],
        "day": [2, -(2**63)],
    }
    assert_columns(tmp_path / "a.parquet", expected)


def test_damaged_row_group_rejects_only_its_rows(tmp_path):
    path, values = tmp_path / "a.parquet", np.arange(300) * 0.5
    pq.write_table(pa.table({"x": values}), path, row_group_size=100, write_page_checksum=True)
    assert_regions_equal(path, "x", values)
    chunk, content = pq.read_metadata(path).row_group(1).column(0), bytearray(path.read_bytes())
    content[chunk.dictionary_page_offset + 60] ^= 1
    columns = convert_samples(write_file(tmp_path / "b.parquet", content), max_invalid=100)
    assert_equal(columns["x"], np.delete(values, np.s_[100:200]))


def test_record_batches_keep_the_text_of_chosen_columns(tmp_path):
    write_file(tmp_path / "a.csv", "key,x,y\n1.50,1,2\n2,,3\n")
    pq.write_table(pa.table({"key": [LARGE], "x": [1], "y": [2]}), tmp_path / "a.parquet")
    expected = {
        "a.csv": {"x": [1, None], "key": ["1.50", "2"]},
        "a.parquet": {"x": [1], "key": [str(LARGE)]},
    }
    for name, columns in expected.items():
        info = stat_input(str(tmp_path / name))
        batches = iterate_record_batches(info, TableOptions(), ["x", "key"], text_columns=["key"])
        assert pa.Table.from_batches(batches).to_pydict() == columns


@pytest.mark.slow
def test_other_inputs_do_not_import_pyarrow(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(3))
    write_file(tmp_path / "labels.csv", PLAIN)
    arguments = ["convert", "--input", f"{tmp_path}/*.*", "--sample", "row", "--workers", "1"]
    command = [sys.executable, "-X", "importtime", "-m", "shardmill", *arguments]
    result = subprocess.run(
        [*command, "--output", tmp_path / "out"], capture_output=True, check=True
    )
    assert b"pyarrow.lib" not in result.stderr


@pytest.mark.parametrize(
    ("name", "shape", "sums"),
    [
        ("labels/chexpert_train.csv", (2, 19), {"Label1": 2, "Label2": 2}),
        ("labels/ljspeech_metadata.csv", (2, 3), {}),
        ("labels/open_images_bbox.csv", (67, 13), {"Confidence": 67, "XMin": 27.840123}),
        ("labels/librispeech_supervisions.jsonl.gz", (38, 8), {"start": 0, "duration": 299.01}),
        ("labels/umi_tools_counts.tsv.gz", (22, 3), {"count": 145}),
        ("parquet/int32_with_nulls.parquet", (1000, 1), {"int32_field": -1.23832546e10}),
        ("parquet/list_columns.parquet", (3, 2), {"int64_list": 11}),
    ],
)
def test_public_file(samples, capsys, name, shape, sums):
    columns = convert_samples(samples / name)
    assert {(len(values), len(columns)) for values in columns.values()} == {shape}
    for column, expected in sums.items():
        assert sum(map(np.nansum, columns[column])) == pytest.approx(expected)
    assert np.isnan(columns.get("int32_field", [NAN] * 275)).sum() == 275
    assert inspect.main([str(samples / name)]) == 0
    output = capsys.readouterr().out
    assert all(column in output for column in sums)
