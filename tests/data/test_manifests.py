import pytest

from ssnet_torch.data import read_manifest

CLEAN = "path,labels,split\nx/a.jpg,cat,train\nx/b é.jpg,cat|dog,test\n"


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "list.csv").write_bytes(text.encode(encoding))
    rows = read_manifest(tmp_path / "list.csv")
    return [(row.path.relative_to(tmp_path).as_posix(), row.labels, row.split) for row in rows]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace("|", " | "),
        CLEAN.replace("path,labels,split", '"Path","Label","SPLIT"').replace("train", "Train"),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("/", "\\"),
        "My photos, 2nd try\n\n" + CLEAN,
        CLEAN + CLEAN,
        CLEAN.replace("cat|dog", "\"['cat', 'dog']\"").replace(",cat,", ",['cat'],"),
        CLEAN.replace("cat|dog", "['dog' 'cat']"),
        CLEAN.replace(",", ";").replace("cat|dog", '["cat","dog"]'),
        "split,labels,path\ntrain,cat,x/a.jpg\ntest,dog|cat|,x/b é.jpg",
    ],
)
def test_the_usual_ways_of_saving(tmp_path, text):
    assert read(tmp_path, text) == [("x/a.jpg", ("cat",), "train"), ("x/b é.jpg", ("cat", "dog"), "test")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("file,class\na.jpg,cat", "no header.*file,class"),
        ("path,labels\n", "lists no images"),
        ("path,labels,labels\na.jpg,cat,dog", "two columns are named labels"),
        ("path,labels\na.jpg,cat,dog", "line 2: more cells"),
        (CLEAN + ",cat,train", "line 4: the path is empty"),
        (CLEAN + "c.jpg,cat,", "line 4: the split is ''"),
        (CLEAN + "x/./a.jpg,cat,test", "line 4: .* also on line 2"),
        (CLEAN + "c.jpg,Cat,test", "line 4: 'Cat' is spelled 'cat' on line 2"),
        (CLEAN + 'c.jpg,"cat, dog",test', "line 4: .* several labels"),
        ("path,labels\na.jpg,scab rust\nb.jpg,rust scab", "line 3: 'rust scab' is spelled 'scab rust'"),
        ("path,labels\na.jpg,scab\nb.jpg,rust\nc.jpg,scab rust", "line 4: .* several labels"),
        (CLEAN + 'c.jpg,"[1, 2]",test', "line 4: .* several labels"),
        ("path,labels\na.jpg,1.5\nb.jpg,1.50E+00", "line 3: .* is spelled '1.5'"),
        ("path,labels\na.jpg,007\nb.jpg,7", "line 3: '7' is spelled '007'"),
        *[(CLEAN + f"c.jpg,{mark},test", "line 4: .* missing label") for mark in ("NA", "nan", "#N/A", "#REF!")],
        (CLEAN + 'c.jpg,"cat,test\nd.jpg,dog,test', "line 4: a quotation mark"),
        (CLEAN + 'c.jpg,"cat,test\nd.jpg,dog",test', "line 4: .* line break"),
    ],
)
def test_doubtful_manifests_are_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_refused(tmp_path, encoding):
    with pytest.raises(ValueError, match="CSV UTF-8"):
        read(tmp_path, CLEAN, encoding)


def test_unused_columns_are_reported(tmp_path, caplog):
    assert read(tmp_path, "path,labels,subset\na.jpg,cat,test") == [("a.jpg", ("cat",), "train")]
    assert "not subset" in caplog.text


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["1", "1.0", "2.0", "2.5", '"1,000"'], ["1", "1", "2.0", "2.5", "1,000"]),
        (["sea", "lion", "sea lion", "polar bear"],) * 2,
        (["none", "Na", "[unknown]", "(0-10]", "A+", "A-"],) * 2,
    ],
)
def test_labels_that_only_look_doubtful(tmp_path, cells, labels):
    rows = read(tmp_path, "path,labels\n" + "".join(f"{i}.jpg,{cell}\n" for i, cell in enumerate(cells)))
    assert [label for _, (label,), _ in rows] == labels
