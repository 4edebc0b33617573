"""`join` against pandas."""

import numpy as np
import pandas as pd
import pytest

import shardmill
from shardmill.cli.commands import verify
from shardmill.sources import join_index
from shardmill.storage import spool
from tests.reference import convert, read_column, read_rejections, write_h5

pytestmark = pytest.mark.slow

LABELS = "id;diagnosis;age\n7;flu;1\n007;cold;2\n008;flu;3\n009;flu;4\n"
LABEL_COLUMNS = {"age": "age", "label": {"column": "diagnosis", "read_as": "label"}}


def write_arrays(directory, *stems):
    for stem in stems:
        (directory / stem).parent.mkdir(parents=True, exist_ok=True)
        np.save(directory / f"{stem}.npy", np.arange(3))
    return directory / "**/*.npy"


def convert_with_labels(directory, content=LABELS, join=(), **keys):
    (directory / "labels.csv").write_text(content)
    join = {
        "table": directory / "labels.csv",
        "left_on": "stem",
        "right_on": "id",
        "columns": LABEL_COLUMNS,
        **dict(join),
    }
    return convert(directory / "out", directory / "*.npy", sample="file", join=join, **keys)


def count_unjoined_rows(manifest):
    return manifest.notes.get("a row of the joined table has no sample", 0)


@pytest.mark.parametrize(("suffix", "workers"), [("csv", 2), ("parquet", 1)])
def test_join_on_feature_matches_pandas(tmp_path, suffix, workers):
    random = np.random.default_rng(0)
    ids = random.integers(0, 30_100, 2000)
    write_h5(tmp_path / "a.h5", id=ids)
    table = pd.DataFrame({"id": random.permutation(30_000), "count": np.arange(30_000)})
    table["weight"], table["name"] = (
        table["count"].where(table["id"] % 7 > 0),
        "n" + table["id"].astype(str),
    )
    getattr(table, f"to_{suffix}")(path := tmp_path / f"table.{suffix}", index=False)
    keys = {"sample": "row", "join": {"table": path, "left_on": "id"}, "max_invalid": "5%"}
    manifest = convert(tmp_path / "out", tmp_path / "a.h5", workers=workers, **keys)

    expected = pd.DataFrame({"id": ids}).merge(table)
    expected["name"] = expected["name"].str.encode("ascii")
    for name in expected:
        np.testing.assert_array_equal(
            read_column(tmp_path / "out", name), expected[name].to_numpy()
        )
    assert manifest.invalid == {"missing row": len(ids) - len(expected)}
    assert count_unjoined_rows(manifest) == len(table) - expected["id"].nunique()
    streamed = shardmill.stream(shardmill.Recipe(input=tmp_path / "a.h5", **keys))
    assert [sample["count"] for sample in streamed] == expected["count"].tolist()
    verify.main([str(tmp_path / "out"), "--all"])


def test_table_is_read_once_for_all_tasks_and_processes(tmp_path, monkeypatch):
    reads, read_table = [], join_index._read_table
    monkeypatch.setattr(join_index, "_read_table", lambda *a: reads.append(a) or read_table(*a))
    write_arrays(tmp_path, "007", "008", "009")
    content = LABELS + "".join(f"x{index};flu;1\n" for index in range(30_000))
    assert len(convert_with_labels(tmp_path, content, records_per_shard=1).shards) == 3
    assert len(reads) == 1
    first = join_index.load_join_index(*reads[0])
    read_count = len(reads)
    monkeypatch.setattr(spool, "_spools", {})  # As in another process.
    assert join_index.load_join_index(*reads[0]) is not first
    assert len(reads) == read_count


def test_append_accepts_new_rows_and_refuses_changed_rows(tmp_path):
    write_arrays(tmp_path, "007", "008", "010")
    manifest = convert_with_labels(tmp_path, max_invalid=1)
    assert read_column(tmp_path / "out", "label").tolist() == [0, 1]
    assert count_unjoined_rows(manifest) == 2
    assert (
        "labels.csv has no row whose 'id' is '010'"
        in read_rejections(tmp_path / "out")[0]["detail"]
    )

    grown = LABELS.replace("007;", "010;cold;5\n007;")
    with pytest.raises(shardmill.ShardmillError, match="other input files"):
        convert_with_labels(tmp_path, grown, max_invalid=1)
    write_arrays(tmp_path, "009")
    manifest = convert_with_labels(tmp_path, grown, append=True)
    assert read_column(tmp_path / "out", "age").tolist() == [2, 3, 4, 5]
    assert (manifest.found, manifest.invalid, count_unjoined_rows(manifest)) == (4, {}, 1)
    with pytest.raises(shardmill.ShardmillError, match=r"such as '008'.*--overwrite"):
        convert_with_labels(tmp_path, grown.replace("008;flu", "008;cold"), append=True)


@pytest.mark.parametrize(
    ("content", "join", "message"),
    [
        (
            LABELS + "008;flu;9\n",
            {},
            r"labels.csv: 'id' is '008' in the data rows 3 and 5.*multiple",
        ),
        (
            LABELS,
            {"columns": ["agee"]},
            r"labels.csv: there is no column 'agee'. Did you mean 'age'",
        ),
        (LABELS, {"left_on": "stemm"}, r"neither a feature nor a part. Did you mean 'stem'"),
        (LABELS, {"left_on": "data"}, r"left_on 'data' needs one value a sample"),
        (LABELS, {"columns": {"data": "age"}}, r"'data' is a feature of the inputs too"),
        (LABELS, {"table": "absent.csv"}, r"absent.csv does not exist"),
        (
            LABELS.replace("cold", ""),
            {},
            r"'label' is empty or none of its classes for the key '007'",
        ),
    ],
)
def test_bad_input_is_reported(tmp_path, content, join, message):
    write_arrays(tmp_path, "007", "008")
    with pytest.raises(shardmill.ShardmillError, match=message):
        convert_with_labels(tmp_path, content, join)


def test_index_is_the_offsets_of_a_tile(tmp_path):
    values = np.arange(1.0, 21).reshape(4, 5)
    np.save(tmp_path / "a.npy", values)
    rows = [f'"a_{y},{x}",{y * 10 + x}\n' for x in (0, 3) for y in (0, 2)]
    (tmp_path / "table.csv").write_text("tile,code\n" + "".join(rows))
    convert(
        tmp_path / "out",
        tmp_path / "a.npy",
        tile=[2, 3],
        edge="pad",
        features={"x": "data", "offsets": {"part": "index"}},
        join={"table": tmp_path / "table.csv", "left_on": "{stem}_{index}", "right_on": "tile"},
        normalize="x",
    )
    assert read_column(tmp_path / "out", "offsets").tolist() == [[0, 0], [0, 3], [2, 0], [2, 3]]
    assert read_column(tmp_path / "out", "code").tolist() == [0, 3, 20, 23]
    assert shardmill.open(tmp_path / "out").statistics["x"].mean == pytest.approx(values.mean())


def test_multiple_gives_all_rows_in_order(tmp_path):
    write_arrays(tmp_path, "a", "b")
    content = "id,x,y,kind\nb,1,2,dog\na,3,4,cat\nb,5,6,cat\n"
    columns = {"points": ["x", "y"], "label": {"column": "kind", "read_as": "label"}}
    convert_with_labels(tmp_path, content, {"columns": columns, "multiple": True})
    actual = [(s["points"].tolist(), s["label"].tolist()) for s in shardmill.open(tmp_path / "out")]
    assert actual == [([[3, 4]], [0]), ([[1, 2], [5, 6]], [1, 0])]


@pytest.mark.parametrize(
    ("name", "key", "column", "options"),
    [
        ("open_images_bbox.csv", "ImageID", "XMin", {"multiple": True}),
        ("umi_tools_counts.tsv.gz", "gene", "count", {"multiple": True}),
        ("librispeech_supervisions.jsonl.gz", "id", "duration", {}),
        ("ljspeech_metadata.csv", "id", "text", {"column_names": ["id", "text", "normalized"]}),
        (
            "chexpert_train.csv",
            "Path",
            "Frontal/Lateral",
            {"left_on": "{a}/{b}/{c}/{d}/{stem}.jpg"},
        ),
    ],
)
def test_public_label_files(tmp_path, samples, name, key, column, options):
    path = samples / "labels" / name
    if "jsonl" in name:
        table = pd.read_json(path, lines=True, precise_float=True)
    else:
        delimiter = "\t" if "tsv" in name else "|" if "ljspeech" in name else ","
        table = pd.read_csv(path, sep=delimiter, names=options.get("column_names"))
    expected = table.groupby(table[key].str.removesuffix(".jpg"))[column].agg(list)
    inputs = write_arrays(tmp_path / "input", *expected.index)
    join = {"table": path, "left_on": "stem", "right_on": key, "columns": {"value": column}}
    keys = {"pattern": "{a}/{b}/{c}/{d}/*.npy", "root": tmp_path / "input"}
    convert(tmp_path / "out", inputs, sample="file", join=join | options, **keys)
    dataset = shardmill.open(tmp_path / "out")
    actual = {}
    for index, sample in enumerate(dataset):
        values = np.ravel(sample["value"]).tolist()
        stem = dataset.source(index).file.removesuffix(".npy")
        actual[stem] = [value.decode() if isinstance(value, bytes) else value for value in values]
    assert actual == expected.to_dict()
