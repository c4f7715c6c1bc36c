from pathlib import Path

import pytest

from pvlight.errors import InputError, PvlightWarning, issued_warnings, library_call, public_text, warn
from pvlight.files import name_of


@library_call()
def call(*messages, inner=None):
    for message in messages:
        warn(message)
    return (call(*inner) if inner else None), issued_warnings()


def test_a_call_keeps_its_own_warnings_and_those_of_calls_inside_it_and_says_each_once():
    with pytest.warns(PvlightWarning) as caught:
        (_, inner), outer = call("a", "b", "a", inner=["b", "c"])
    assert (inner, outer) == (["b", "c"], ["a", "b", "c"])
    assert [str(one.message) for one in caught] == outer
    assert call() == (None, [])


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://me:SECRET@host:81/a.tif?sig=SECRET", "http://host:81/a.tif"),
        ("https://me:SEC/R?E@T@host/a.tif", "https://host/a.tif"),
        ("https://SECRET@host/v1/SECRET/a.tif#SECRET", "https://host/…/a.tif"),
        ("https://host:81/wms?user=me@SECRET.org&key=SECRET", "https://host:81/wms"),
        ("https://host/a.tif;jsessionid=SECRET", "https://host/a.tif"),
        ("/vsizip//vsicurl/https://host/a.zip?key=SECRET", "https://host/a.zip"),
        ("/vsicurl?header.Key=SECRET&url=https%3A%2F%2Fhost%2Fa.tif%3Fsig%3DSECRET", "https://host/a.tif"),
        ("s3://KEY:SECRET@bucket/a.tif", "s3://bucket/a.tif"),
    ],
)
def test_no_message_shows_a_secret_of_a_url(url, shown):
    assert str(InputError(f"Cannot read '{url}'. Try {url}.")) == f"Cannot read '{shown}'. Try {shown}."
    with pytest.warns(PvlightWarning) as caught:
        assert call(f"{url} is odd.")[1] == [f"{shown} is odd."]
    assert str(caught[0].message) == f"{shown} is odd."
    assert name_of(url) == shown.rpartition("/")[2]


def test_stored_text_names_files_without_their_folders(tmp_path):
    (folder := tmp_path / "Client Name" / "2026").mkdir(parents=True)
    text = f"{folder / 'a b.tif'} (/gone/away/c.tif), 'C:\\Users\\me\\d.tif' and {folder}: 3 kWh/m², 1 / 2."
    assert public_text(text) == "a b.tif (c.tif), 'd.tif' and 2026: 3 kWh/m², 1 / 2."
    assert name_of(f"{folder}/zones.gpkg|layername=a/b") == "zones.gpkg|layername=a/b"
    assert name_of(f"{folder}/") == name_of(folder / "x" / "..") == "2026"


def test_a_message_shows_a_path_from_the_working_folder_and_a_result_only_its_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (sheets := Path("Müller (private)", "my sheets")).mkdir(parents=True)
    error = InputError(f"The sheet {tmp_path / sheets / 'a.tif'} is damaged.")
    assert str(error) == f"The sheet {sheets / 'a.tif'} is damaged."
    with pytest.warns(PvlightWarning, match="my sheets"):
        assert call(str(error))[1] == ["The sheet a.tif is damaged."]
