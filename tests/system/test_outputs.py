"""Outputs get names of their own inside their folder, and one command at a time writes them."""

import sys
from pathlib import Path, PureWindowsPath

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dinov2_win.errors import UserError
from dinov2_win.system import outputs
from dinov2_win.system.output_names import paths_inside


def names_for(*names, reserved=()):
    return [path.relative_to("out").as_posix() for path in paths_inside(Path("out"), names, reserved)]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("val/猫 1.png", "val/猫 1.png"),
        (":../:../keep/a.png", "keep/a.png"),
        ("..\\.. \\.:./a.png", "a.png"),
        ("C:\\photos\\a.png", "C/photos/a.png"),
        ("//server/share/a.png", "server/share/a.png"),
        ("aux/Nul.tar.png", "_aux/_Nul.tar.png"),
        ("console/com10.png", "console/com10.png"),
        ('what?./"a"\n.png', "what_/_a__.png"),
        ("猫" * 90 + ".png", "猫" * 73 + ".png"),
    ],
)
def test_a_name_becomes_one_that_windows_can_store_in_the_folder(name, expected):
    assert names_for(name) == [expected]


def test_names_that_would_be_one_file_get_numbers():
    assert names_for("a.png", "A.PNG", "../a.png", "a (2).png") == ["a.png", "A (3).PNG", "a (4).png", "a (2).png"]
    assert names_for("a.png", "a.png/b.png") == ["a (2).png", "a.png/b.png"]
    assert names_for("Table.csv/a.png", reserved=["table.csv"]) == ["_Table.csv/a.png"]


@given(st.lists(st.lists(st.sampled_from([*"aA./\\: ", "..", "C:", "nul"])).map("".join), max_size=6))
def test_any_names_stay_inside_and_apart_on_windows(names):
    paths = [PureWindowsPath("D:/out", name) for name in names_for(*names)]
    assert len(set(paths)) == len(names)
    for path in paths:
        assert PureWindowsPath("D:/out") in path.parents
        assert not any(part.endswith((".", " ")) or part == "nul" for part in path.parts)
        assert not set(path.parents) & set(paths)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows lets few users make links")
def test_a_link_cannot_lead_an_output_out_of_its_folder():
    Path("out").mkdir()
    Path("photos").mkdir()
    Path("out/val").symlink_to("../photos")
    with pytest.raises(UserError, match="leads out of the output folder"):
        names_for("val/new/a.png")
    assert paths_inside(Path("out/val"), ["a.png"]) == [Path("out/val/a.png")]


def test_one_command_at_a_time_writes_a_file_and_clears_what_a_kill_left(monkeypatch):
    monkeypatch.setattr(outputs, "_SECONDS_TO_LET_GO", 0)
    Path("out").mkdir()
    others = {Path("out/b.csv.0123abcd.partial"), Path("out/a.csv.mine.partial")}
    for path in (*others, Path("out/a.csv.0123abcd.partial")):
        path.touch()
    with (
        outputs.locked(Path("out/a.csv")),
        pytest.raises(UserError, match="Another command is writing"),
        outputs.locked(Path("out/a.csv")),
    ):
        pass
    assert set(Path("out").iterdir()) == others
