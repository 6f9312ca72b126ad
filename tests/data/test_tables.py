"""A table reads the same however it was saved, and a bad one is refused with its line."""

import openpyxl
import pytest
from data_files import contents, opened, write_images

from dinov2_win.data.manifest.tables import rows
from dinov2_win.errors import UserError

EXPECTED = [("a.png", "chat, gris", "train"), ("b c.png", "Möwe", "val"), ("d.jpg", "Möwe", "test")]
PLAIN = 'file,label,split\nb c.png,Möwe,val\na.png,"chat, gris",train\nd.jpg,Möwe,test\n'
SEMICOLONS = "file;label;split\nb c.png;Möwe;val\na.png;chat, gris;train\nd.jpg;Möwe;test\n"


@pytest.fixture
def table(tmp_path):
    """Return a function that saves a table beside three images."""
    write_images(tmp_path, ["a.png", "b c.png", "d.jpg"])

    def save(text, encoding="utf-8", name="labels.csv"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


@pytest.mark.windows
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.rstrip(),
        SEMICOLONS,
        SEMICOLONS.replace(";", "\t"),
        "sep=;\n" + SEMICOLONS,
        "Images;;\n;;\n" + SEMICOLONS.replace("\n", "\n;;\n\n"),
        "Files, labels and splits of 2024\n\n" + PLAIN,
        "".join(f";{line};;\n" for line in SEMICOLONS.splitlines()),
        SEMICOLONS.replace(";", " ; "),
        SEMICOLONS.replace("file;label;split", "File Name;CLASS;Subset").replace(";val", ";Validation"),
        SEMICOLONS.replace("file", "image_id").replace(".png", "").replace(".jpg", ""),
        SEMICOLONS.replace("a.png", ".\\A.PNG"),
        SEMICOLONS + SEMICOLONS,
        "id;split;note;label;file\n1;val;0,5;Möwe;b c.png\n2;train;;chat, gris;a.png\n3;test;x;Möwe;d.jpg\n",
    ],
)
def test_every_ordinary_form_gives_the_same_dataset(table, text, encoding):
    assert contents(table(text, encoding)) == EXPECTED


def test_columns_are_found_by_content_or_by_the_users_names(table):
    expected = [("a.png", "x", "none"), ("d.jpg", "y", "none")]
    assert contents(table("a.png,x\nd.jpg,y\n")) == expected
    assert contents(table("Datei;Klasse\na;x\nd;y\n")) == expected
    unusual = table("Nr,Bild,Art,Ort\n1,a,x,Bonn\n2,d,y,Ulm\n")
    assert contents(unusual, file_column="bild", label_column="Art") == expected
    assert contents(unusual, file_column="2", label_column="3") == expected
    with pytest.raises(UserError, match=r"3 Art \(x, y\); 4 Ort \(Bonn, Ulm\)"):
        contents(unusual)
    assert len(opened(unusual)) == 2  # Where no label is needed, nothing is asked.
    assert opened(table(PLAIN), label_column="none").classes == []
    for text in (
        ",photo,grade\n0,a.png,x\n1,d.jpg,y\n",
        "a.png x\nd.jpg y\n",
        "image,dataset,dx\na,vienna,x\nd,rome,y\n",
    ):
        assert contents(table(text)) == expected
    assert contents(table("a.png,x,val\n")) == [("a.png", "x", "val")]
    assert contents(table("file,label\nC:\\Users\\other\\a.png,x\n/home/other/d.jpg,y\n")) == expected
    for text in ("image,mask\na.png,d.jpg\n", "filename,width\na.png,640\n"):
        assert contents(table(text)) == [("a.png", None, "none")]


def test_a_row_number_is_not_taken_for_a_file(table, tmp_path):
    write_images(tmp_path, ["1.png", "2.png", "cafe\u0301.png"])
    expected = [("1.png", "y", "none"), ("2.png", "x", "none"), ("cafe\u0301.png", "x", "none")]
    assert contents(table("id,photo,label\n1,2.png,x\n2,1.png,y\n3,caf\xe9.png,x\n")) == expected


def test_without_a_column_the_folders_give_the_splits(table, tmp_path):
    write_images(tmp_path, ["train/1.png", "test/2.png"])
    assert contents(table("path,label\ntrain/1.png,x\ntest/2.png,y\n")) == [
        ("test/2.png", "y", "test"),
        ("train/1.png", "x", "train"),
    ]
    assert list(opened(table("id,label\n1,x\n2,y\n", name="train.csv")).names()) == ["train/1.png"]


@pytest.mark.windows
def test_a_list_of_paths_takes_its_classes_from_the_folders(table, tmp_path):
    write_images(tmp_path, ["pets/cat/1, old.png", "pets/dog/2.png"])
    listing = table(f'"{tmp_path / "pets" / "dog" / "2.png"}"\n\npets\\cat\\1, old.png\n', name="files.txt")
    assert contents(listing) == [("pets/cat/1, old.png", "cat", "none"), ("pets/dog/2.png", "dog", "none")]


def test_files_are_found_below_the_table_or_in_a_given_folder(tmp_path):
    write_images(tmp_path, ["train/0.png", "test/0.png", "part_2/7.png", "far/away/0.png"])
    (tmp_path / "train.csv").write_text("id,label\n0,x\n7,y\n")
    assert list(opened(tmp_path / "train.csv").names()) == ["part_2/7.png", "train/0.png"]
    elsewhere = opened(tmp_path / "train.csv", image_folder=str(tmp_path / "far" / "away"))
    assert elsewhere.ref(0).path.endswith(str(tmp_path / "far" / "away" / "0.png"))

    (tmp_path / "train.csv").rename(tmp_path / "labels.csv")
    with pytest.raises(UserError, match=r"line 2: 0 could be .* --image-folder"):
        opened(tmp_path / "labels.csv")


def test_missing_files_are_counted_and_named(table, printed):
    assert contents(table(PLAIN + "gone.png,x,train\nlost,x,val\n")) == EXPECTED
    assert "2 of the files that" in (output := printed())
    assert "gone.png (line 5), lost (line 6)" in output


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("", {}, "is empty"),
        ("file,label\n", {}, "line 2: there are no rows"),
        ("size,weight\n1,2\n", {}, "no column of files among: 1 .size, 1.; 2 .weight"),
        (PLAIN, {"label_column": "kind"}, "no column kind. It has: 1 file"),
        (PLAIN + "a.png,dog,train\n", {}, "line 5: a.png is labeled 'dog' here"),
        (PLAIN + "d.jpg,Möwe,val\n", {}, "line 5: d.jpg is in another split"),
        (PLAIN.replace("test", "fold 3"), {}, "line 4: the split is 'fold 3'"),
        (PLAIN.replace('"', ""), {}, "line 3: it has 4 cells"),
        (PLAIN.replace('gris"', "gris"), {}, "line 3: .* quote left open"),
        (PLAIN + ",dog,train\n", {}, "line 5: it names no file"),
        ("file,label\nx.png,a\ny.png,b\n", {}, r"None of the 2 files .* x.png \(line 2\)"),
    ],
)
def test_a_bad_table_is_refused_with_its_line(table, text, settings, message):
    with pytest.raises(UserError, match=message):
        contents(table(text), **settings)


def test_tables_past_the_limits_are_refused_unread(table):
    with pytest.raises(UserError, match="the limit is 5,000,000"):
        opened(table("a\n" * (rows.MAX_ROWS + 2)))
    with table("").open("wb") as file:
        file.truncate(rows.MAX_BYTES + 1)
    with pytest.raises(UserError, match="larger than 512 MiB"):
        opened(file.name)
    with pytest.raises(UserError, match="as a spreadsheet"):
        opened(table("", name="labels.xlsx"))


@pytest.mark.parametrize(("yes", "no"), [("True", "False"), ("1", "0"), ("WAHR", "FALSCH")])
def test_a_column_of_truth_values_marks_the_validation_images(table, yes, no):
    text = f"path,label,is_valid\na.png,x,{no}\nd.jpg,y,{yes}\n"
    assert contents(table(text)) == [("a.png", "x", "train"), ("d.jpg", "y", "val")]


def test_labels_that_differ_only_in_case_are_pointed_out(table, printed):
    assert opened(table("file,label\na.png,Cat\nd.jpg,cat\n")).classes == ["Cat", "cat"]
    assert "two classes: Cat and cat" in printed()


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("image,cat,dog\na,1.0,0.0\nb c,0.0,1.0\nd,1.0,0.0\n", ["cat", "dog", "cat"]),
        ("filename, cat, dog\na.png, 1, 0\nb c.png, 0, 1\nd.jpg, 1, 0\n", ["cat", "dog", "cat"]),
        ("a.png Alpha Two\nb c.png Alpha\nd.jpg Beta\n", ["Alpha Two", "Alpha", "Beta"]),
        ("1 a.png x\n2 b c.png y\n3 d.jpg x\n", ["x", "y", "x"]),
        ("file,label\na.png,1\nb c.png,1.0\nd.jpg,NA\n", ["1", "1", None]),
        ("file,label\na.png,猫\nb c.png,狗\nd.jpg,猫\n", ["猫", "狗", "猫"]),
        pytest.param(f"file,label,outline\na.png,x,{'7 ' * 99_999}\nb c.png,y,\nd.jpg,x,\n", list("xyx"), id="huge"),
    ],
)
def test_labels_as_people_write_them(table, text, labels):
    assert [label for _, label, _ in contents(table(text))] == labels


@pytest.mark.parametrize(
    ("values", "content"), [(["0.5", "1.25", "3.5"], "measured numbers"), (["x|y", "x", "y"], "lists of tags")]
)
def test_what_is_not_a_class_is_named(table, values, content):
    rows = [f"{name},{value}" for name, value in zip(["a", "b c", "d"], values)]
    with pytest.raises(UserError, match=content):
        contents(table("\n".join(["file,label", *rows])))


def test_a_workbook_is_read_from_the_sheet_that_names_files(tmp_path):
    write_images(tmp_path, ["001.jpg", "002.jpg", "003.jpg"])
    workbook = openpyxl.Workbook()
    workbook.active.append(["About this study"])
    sheet = workbook.create_sheet()
    for row in (["id", "grade"], [1, 3], [2, 4.0], [3]):
        sheet.append(row)
    sheet.merge_cells("B3:B4")
    workbook.save("labels.xlsx")
    assert contents("labels.xlsx") == [("001.jpg", "3", "none"), ("002.jpg", "4", "none"), ("003.jpg", "4", "none")]


def test_a_numbered_split_is_refused_until_its_meaning_is_given(table):
    path = table("file,label,split\na.png,x,0\nd.jpg,y,1\n")
    with pytest.raises(UserError, match="--split-column split=1"):
        contents(path)
    assert contents(path, split_column="split=1") == [("a.png", "x", "train"), ("d.jpg", "y", "val")]


def test_folders_give_no_labels_while_a_column_could(table, tmp_path):
    write_images(tmp_path, ["monday/1.png", "friday/2.png"])
    path = table("file,finding,operator\nmonday/1.png,x,Ann\nfriday/2.png,y,Bo\n")
    with pytest.raises(UserError, match="2 finding"):
        contents(path)
    assert [label for _, label, _ in contents(path, label_column="folders")] == ["friday", "monday"]
