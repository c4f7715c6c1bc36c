import os
import subprocess
import sys
from itertools import count

import pandas
import pytest

from pvlight import InputError, PvlightWarning, folders
from pvlight.files import read_csv, write_csv
from pvlight.folders import check_out, reading, result_folder

NAMES = ("a.csv", "b.html", "more/c.json")
# It writes the result "new", and is killed just before its Nth rename.
KILLED_RUN = """
import os, sys
from pvlight.folders import result_folder
renames = []
def kill(event, _):
    if event == "os.rename":
        renames.append(event)
        if len(renames) == int(sys.argv[2]):
            os._exit(9)
sys.addaudithook(kill)
with result_folder(sys.argv[1], "map") as stage:
    (stage / "more").mkdir()
    for name in sys.argv[3:]:
        (stage / name).write_text("new")
"""


def write(folder, text, names=NAMES, kind="map", **options):
    with result_folder(folder, kind, **options) as stage:
        (stage / "more").mkdir()
        for name in names:
            (stage / name).write_text(text)


def content(folder):
    files = (path for path in folder.rglob("*.*") if path.is_file() and folders.HIDDEN not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_a_result_replaces_its_own_files_and_keeps_all_others(tmp_path):
    (tmp_path / "b.html").write_text("mine")
    with pytest.warns(PvlightWarning, match="b.html as b.edited-1.html"):
        write(tmp_path, "old")
    before = (tmp_path / "a.csv").stat()
    (tmp_path / "a.csv").write_text("odd")
    os.utime(tmp_path / "a.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.warns(PvlightWarning, match="kept: a.csv as a.edited-1.csv.$"):
        write(tmp_path, "new")
    kept = {"a.edited-1.csv": "odd", "b.edited-1.html": "mine"}
    assert content(tmp_path) == dict.fromkeys(NAMES, "new") | kept


@pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")
@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"stale": NAMES}, {"b.1.html": "old"}),
        ({"keep": True}, {"a.1.csv": "old", "b.html": "old"}),
        ({"kind": "audit"}, {"a.edited-1.csv": "old", "b.html": "old"}),
    ],
)
def test_an_earlier_result_is_set_aside_where_it_is_not_replaced(tmp_path, options, kept):
    write(tmp_path, "old", NAMES[:2])
    write(tmp_path, "new", NAMES[:1], **options)
    assert content(tmp_path) == {"a.csv": "new"} | kept


@pytest.mark.filterwarnings("ignore::pvlight.PvlightWarning")
def test_a_kill_at_any_move_leaves_one_whole_result_and_every_edit(tmp_path):
    outcomes = set()
    for moment in count(1):
        write(folder := tmp_path / str(moment), "old")
        (folder / "a.csv").write_text("edit")
        run = subprocess.run(
            [sys.executable, "-c", KILLED_RUN, folder, str(moment), *NAMES], capture_output=True
        )
        left = content(folder)
        assert not {"old", "new"} <= set(left.values())
        assert "edit" in left.values()
        assert "more/c.json" not in left or left.keys() >= set(NAMES)
        (folder / "b.html").write_text("edit after the kill")
        with reading(folder):
            whole = content(folder)
        assert {"edit", "edit after the kill"} <= set(whole.values())
        assert (whole["a.csv"], whole["more/c.json"]) in [("edit", "old"), ("new", "new")]
        outcomes.add(whole["more/c.json"])
        if not run.returncode:
            break
    assert outcomes == {"old", "new"}


def test_a_failure_leaves_the_folder_as_it_was(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError):
        write(tmp_path / "new" / "out", "new", ["a.csv", "no/folder.txt"])
    assert not list(tmp_path.iterdir())

    write(tmp_path, "old")
    replace = type(tmp_path).replace

    def replace_unless_open(source, target):
        if source == tmp_path / "b.html":
            raise PermissionError(13, "The file is in use")
        return replace(source, target)

    monkeypatch.setattr(type(tmp_path), "replace", replace_unless_open)
    with pytest.raises(InputError, match=r"b\.html cannot be replaced"):
        write(tmp_path, "new")
    monkeypatch.undo()
    (tmp_path / "a.csv-wal").touch()
    with pytest.raises(InputError, match="is open in a program"):
        write(tmp_path, "new")
    with reading(tmp_path):
        assert content(tmp_path) == dict.fromkeys(NAMES, "old") | {"a.csv-wal": ""}


def test_a_second_writer_is_refused_and_a_reader_notices_a_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "_WAIT_S", 0)
    with result_folder(tmp_path, "map") as stage:
        (stage / "a.csv").write_text("first")
        with pytest.raises(InputError, match="Another run is writing"):
            write(tmp_path, "second")
    assert content(tmp_path) == {"a.csv": "first"}
    with pytest.raises(InputError, match="while it was read"), reading(tmp_path):
        write(tmp_path, "third")


def test_an_input_is_never_replaced_under_any_of_its_names(tmp_path):
    write(out := tmp_path / "out", "old")
    (tmp_path / "link.csv").hardlink_to(out / "a.csv")
    for source in (f"{out}/a.csv|layername=a", [tmp_path / "link.csv"], out / "more" / ".." / "b.html"):
        with pytest.raises(InputError, match="would replace the input"):
            write(out, "new", inputs=[None, "https://host/a.csv", source])
    check_out(out, ["other.csv"], [out / "a.csv"])
    assert content(out) == dict.fromkeys(NAMES, "old")


def test_a_fields_name_is_no_formula(tmp_path):
    table = pandas.DataFrame({"id": [1], "=1+1": ["007"], 'a;@"b"': [2], "'-x": [3]})
    write_csv(tmp_path / "a.csv", table, byte_order_mark=False)
    assert (tmp_path / "a.csv").read_text().splitlines()[0] == '''id,"'=1+1","a;@""b""","\'\'-x"'''
    assert read_csv(tmp_path / "a.csv", {"=1+1": "str"}).to_dict() == table.to_dict()
