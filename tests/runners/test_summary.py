import shardmill
from shardmill.console.summary import merge_similar_notes


def test_similar_notes_are_merged():
    notes = {f"left out 'a{n}': its shape does not fit the rows.": 2 for n in range(30)}
    notes |= {"left out 'b'": 1, "left out 'Bob's'": 3, "the split 'test' got no sample": 1}
    notes |= {f"left out '{n}': it is a link to '{n}.h5', which does not exist.": 1 for n in "yz"}
    assert list(merge_similar_notes(notes)) == [
        "left out 'y': it is a link to 'y.h5', which does not exist. Likewise 'z'",
        "left out 'a0': its shape does not fit the rows. Likewise 'a1', 'a2', 'a3' and 26 more (2 times)",
        "left out 'b', 'Bob's' (up to 3 times)",
        "the split 'test' got no sample",
    ]


def test_unreadable_data_is_the_first_note(samples, tmp_path):
    recipe = {"input": samples / "hdf5/nexus*", "output": tmp_path, "sample": "row"}
    lines = str(shardmill.convert(recipe, workers=1, progress=False)).splitlines()
    notes = [line for line in lines if "Note:" in line]
    assert len(notes) == 4 and "pil3_100k/data': it is a link" in notes[0]
