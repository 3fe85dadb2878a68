import unicodedata

import pytest

from edgecdl.data.listing import Entry, read_listing
from edgecdl_runtime.errors import InputError

CLUTTER = (
    *(".DS_Store", "README.txt", ".git/3.jpg", "__MACOSX/cat/._1.jpg", "lost+found/9.jpg"),
    *("$RECYCLE.BIN/9.jpg", "cat/@eaDir/9.jpg", "cat/Thumbs.db", "cat/.thumbnails/1.jpg"),
    *("dog/._2.PNG", "dog/notes.txt"),
)


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


@pytest.fixture
def root(tmp_path):
    return touch(tmp_path / "pets", "cat/1.jpg", "dog/deep/2.PNG", *CLUTTER)


def labels(root, given, known=()):
    """Return the classes of a list with these labels."""
    (root / "list.csv").write_text("path;label\n" + "".join(f"cat/1.jpg;{x}\n" for x in given))
    return [entry.label for entry in read_listing(root / "list.csv", known)]


def expected(root):
    return [Entry(root / "cat/1.jpg", "cat"), Entry(root / "dog/deep/2.PNG", "dog")]


def test_class_folders_are_read_without_their_clutter(root):
    assert read_listing(root) == expected(root)


@pytest.mark.parametrize(
    "text",
    [
        "file_name,label\ncat/1.jpg,cat\ndog/deep/2.PNG,dog\n",
        "\ufeffLabel;File Name\r\ncat;cat\\1.jpg\r\n;\r\ndog;dog\\deep\\2.PNG",
        "Pets, March\n\npath\tlabel\tnote\ncat/1.jpg\t cat \t\ndog/deep/2.PNG\tdog\tblurred\n",
        "path,file_name,label,Label %,#\ncat/1.jpg,1.jpg,cat,9,1\nC:\\old,dog/deep/2.PNG,dog,9,2\n",
        'sep=;\r"Filename";"LABEL"\r"cat/1.jpg";"cat"\r\r.\\dog/deep/2.PNG;dog;;\r',
    ],
)
def test_a_csv_file_as_people_save_it_gives_the_same_entries(root, text):
    (root / "list.csv").write_bytes(text.encode())
    assert read_listing(root / "list.csv") == expected(root)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("cat/1.jpg,", "line 2: the label is empty"),
        ("cat/1.jpg,cat\ncat/9.jpg,cat", "line 3: there is no file cat/9.jpg"),
        ("cat/1.jpg,cat,tabby", "line 2: more cells than columns"),
        ('cat/1.jpg,"cat\ncat/1.jpg,cat', "line 2: .*quotation marks"),
        *((f"cat/1.jpg,{mark}", f"line 2: the label is {mark}") for mark in ("#N/A", "NA")),
        ("cat/1.jpg,0.5\ncat/1.jpg,0.50", "line 3: .*how a number is written"),
        ('cat/1.jpg,5\ncat/1.jpg,"5,000"', "line 3: .*how a number is written"),
        ("cat/1.jpg,4.00638E+12", "line 2: .*lost digits"),
        ("cat/1.jpg,cat\n\ncat/1.jpg,Cat", "line 4: .*'Cat' and 'cat' differ only in case"),
        ("cat/1.jpg,7\ncat/1.jpg,007", "line 3: .*how a number is written"),
        ("cat/1.jpg,c\x1bat", "line 2: .*control characters"),
    ],
)
def test_a_bad_row_is_named_by_its_line(root, rows, cause):
    (root / "list.csv").write_text(f"path,label,\n{rows}\n")
    with pytest.raises(InputError, match=cause):
        read_listing(root / "list.csv")


def test_a_folder_of_sites_is_not_taken_for_new_classes(root):
    with pytest.raises(InputError, match="holds the class folder deep"):
        read_listing(root, known=["Deep"])


@pytest.mark.parametrize(
    "folders",
    [
        ("train/cat", "val/cat"),
        ("train/cat",),
        ("train", "val"),
        ("train", "dev", "extra"),
        ("seg_train/cat", "seg_test/cat"),
        ("train", "validation_images"),
        ("TrainImages", "TestImages"),
        ("images/train/cat", "images/val/cat"),
        ("train2017", "val2017"),
        ("Training Set", "test_set"),
    ],
)
def test_splits_are_not_taken_for_classes(tmp_path, folders):
    touch(tmp_path, *(f"{name}/a.jpg" for name in folders))
    with pytest.raises(InputError, match="holds splits"):
        read_listing(tmp_path)


def test_a_column_that_comes_twice_is_refused(root):
    (root / "list.csv").write_text("path,label,Label\n")
    with pytest.raises(InputError, match="line 1: two columns are called label"):
        read_listing(root / "list.csv")


@pytest.mark.parametrize("names", [("train/1.jpg", "val/1.jpg"), ("train/bus/1.jpg",)])
def test_nor_are_they_where_the_model_knows_trains(tmp_path, names):
    with pytest.raises(InputError, match=r"holds (splits|the class folder)"):
        read_listing(touch(tmp_path, *names), ["bus", "train"])


def test_classes_may_have_a_splits_word_in_their_names(tmp_path):
    names = ["dev_board", "eval_board", "invalid", "test tube", "train_station", "valid"]
    touch(tmp_path, *(f"{name}/monday/1.jpg" for name in names))
    assert [entry.label for entry in read_listing(tmp_path, ["valid"])] == names


def test_folders_that_all_hold_the_same_ones_are_pointed_out(tmp_path, caplog):
    touch(tmp_path, "day/cat/1.jpg", "day/dog/1.jpg", "dusk/cat/1.jpg", "dusk/dog/1.jpg")
    read_listing(tmp_path)
    assert "holds cat, dog; if those are the classes" in caplog.text


def test_class_numbers_are_not_taken_for_new_classes(root):
    with pytest.raises(InputError, match="line 2: the labels are all numbers"):
        labels(root, ["0.000", "1"], known=["cat", "dog"])
    assert labels(root, ["50", "70"], known=["stop", "yield"]) == ["50", "70"]


def test_a_group_that_is_marked_as_missing_is_none(root):
    (root / "list.csv").write_text("path,label,group\ncat/1.jpg,cat,NA\ncat/1.jpg,cat,7.0\n")
    assert [entry.group for entry in read_listing(root / "list.csv")] == ["", "7"]


def test_a_class_on_a_disk_that_is_not_mounted_is_not_passed_over(root):
    (root / "fox").symlink_to("/nowhere/fox")
    with pytest.raises(InputError, match="fox is a link that leads nowhere"):
        read_listing(root)


def test_a_train_is_a_class_beside_a_bus(tmp_path):
    touch(tmp_path, "bus/train/1.jpg", "bus/val/1.jpg", "train/1.jpg")
    assert [entry.label for entry in read_listing(tmp_path)] == ["bus", "bus", "train"]


@pytest.mark.parametrize(
    ("given", "known", "classes"),
    [
        (["1.0", "10.00", "2,0", "1"], [], ["1", "10", "2", "1"]),
        (["7.000000000000000000e+00", "1.0E+01"], [], ["7", "10"]),
        (["1.0", "1.5"], [], ["1.0", "1.5"]),
        (["-1.0", "100.0"], [], ["-1", "100"]),
        (["NA", "cat"], ["NA"], ["NA", "cat"]),
        (["9" * 40, "9" * 39 + "8"], [], ["9" * 40, "9" * 39 + "8"]),
        (["007", "10"], [], ["007", "10"]),
        (["7", "7.0", "8"], ["007"], ["007", "007", "8"]),
        (["1"], ["1.0", "1.5"], ["1.0"]),
    ],
)
def test_a_number_finds_its_class_however_a_spreadsheet_writes_it(root, given, known, classes):
    assert labels(root, given, known) == classes


@pytest.mark.parametrize("other", ["Cat", "cat\u200b", "ｃat"])  # noqa: RUF001 - a full-width letter
def test_another_spelling_of_a_known_class_is_refused(root, other):
    with pytest.raises(InputError, match="differ only in case"):
        read_listing(root, known=[other])
    with pytest.raises(InputError, match=r"line 2: .*in spacing"):
        labels(root, ["red-fox"], known=["red_fox"])


@pytest.mark.parametrize(("on_disk", "in_list"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_accents_match_in_either_form(tmp_path, on_disk, in_list):
    name = unicodedata.normalize(on_disk, "crème brûlée/été 1.jpg")
    text = unicodedata.normalize(in_list, f"path,label\n{name},crème brûlée")
    (touch(tmp_path, name) / "list.csv").write_bytes(text.encode())
    entries = [Entry(tmp_path / name, "crème brûlée")]
    assert read_listing(tmp_path) == read_listing(tmp_path / "list.csv") == entries


def test_links_are_followed_but_not_round_a_loop_or_into_the_other_classes(root, tmp_path):
    (root / "fox").symlink_to(touch(tmp_path / "elsewhere", "3.jpg"))
    (root / "fox/4.jpg").symlink_to(root / "cat/1.jpg")
    (root / "fox/again").symlink_to(root / "fox")
    for stray in ("NOTES.md", "cat/notes.txt"):
        (root / stray).symlink_to("nowhere")
    (root / "cat/up").symlink_to("..")
    (tmp_path / "link").symlink_to(root)
    found = [(entry.path.name, entry.label) for entry in read_listing(tmp_path / "link")]
    assert found == [("1.jpg", "cat"), ("2.PNG", "dog"), ("3.jpg", "fox"), ("4.jpg", "fox")]
