import pytest

from edgecdl.listing import Entry, new_classes, read_listing
from edgecdl_runtime.errors import InputError


@pytest.fixture
def root(tmp_path):
    for name in ("cat/1.jpg", "dog/deep/2.PNG", "dog/._2.PNG", "dog/notes.txt", ".git/3.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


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
    ],
)
def test_a_csv_file_as_people_save_it_gives_the_same_entries(root, text):
    (root / "list.csv").write_bytes(text.encode())
    assert read_listing(root / "list.csv") == expected(root)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("cat/1.jpg,", "line 2: label is empty"),
        ("cat/1.jpg,cat\ncat/9.jpg,cat", "line 3: .*9.jpg does not exist"),
        ("cat/1.jpg,cat,tabby", "line 2: more cells than columns"),
        ('cat/1.jpg,"cat\ncat/1.jpg,cat', "line 2: .*quotation marks"),
        ("cat/1.jpg,c\x1bat", "line 2: .*control characters"),
    ],
)
def test_a_bad_row_is_named_by_its_line(root, rows, cause):
    (root / "list.csv").write_text(f"path,label\n{rows}\n")
    with pytest.raises(InputError, match=cause):
        read_listing(root / "list.csv")


def test_splits_are_not_taken_for_classes(tmp_path):
    for split in ("train", "val"):
        (tmp_path / split / "cat").mkdir(parents=True)
        (tmp_path / split / "cat/1.jpg").touch()
    with pytest.raises(InputError, match="holds splits"):
        read_listing(tmp_path)


def test_a_folder_of_sites_is_not_taken_for_new_classes(root):
    with pytest.raises(InputError, match="holds the class folder deep"):
        read_listing(root, known=["deep"])


def test_system_folders_on_a_card_are_ignored(root):
    for name in ("lost+found", "$RECYCLE.BIN", "cat/@eaDir"):
        (root / name).mkdir()
        (root / name / "9.jpg").touch()
    assert read_listing(root) == expected(root)


@pytest.mark.parametrize(
    "folders",
    [
        ("images/train/cat", "images/val/cat"),
        ("train2017", "val2017"),
        ("Training Set", "test_set"),
    ],
)
def test_nor_are_splits_by_other_names_or_further_down(tmp_path, folders):
    for name in folders:
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "a.jpg").touch()
    with pytest.raises(InputError, match="holds splits"):
        read_listing(tmp_path)


def test_a_column_that_comes_twice_is_refused(root):
    (root / "list.csv").write_text("path,label,Label\n")
    with pytest.raises(InputError, match="line 1: two columns are called label"):
        read_listing(root / "list.csv")


@pytest.mark.parametrize("other", ["1.0", "01"])
def test_one_number_written_in_two_ways_is_refused(other):
    assert new_classes(["class10", "class2", "10", "1.5"], ["1"]) == [
        "1.5",
        "10",
        "class10",
        "class2",
    ]
    with pytest.raises(InputError, match="how a number is written"):
        new_classes([other], ["1"])


def test_two_spellings_of_a_class_are_refused():
    assert new_classes(["dog", "ant"], ["dog"]) == ["ant"]
    with pytest.raises(InputError, match="differ only in case"):
        new_classes(["Dog"], ["dog"])
