import ast
import runpy
from pathlib import Path

import geopandas
import pytest

import pvlight

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_example_goes_from_synthetic_roofs_to_a_map_and_an_audit(tmp_path):
    audit, pv_map, true_arrays = runpy.run_path(EXAMPLES / "roofs_to_map.py")["main"](tmp_path)

    assert isinstance(pv_map.arrays, geopandas.GeoDataFrame)
    assert pv_map.arrays.crs == true_arrays.crs
    assert len(pv_map.arrays) == pytest.approx(len(true_arrays), abs=2)
    found, true = pv_map.arrays.union_all(), true_arrays.union_all()
    assert (found & true).area / (found | true).area > 0.8
    assert len(geopandas.read_file(tmp_path / "map" / "arrays.gpkg")) == len(pv_map.arrays)

    methods = audit.summary["methods"]
    assert audit.summary["split"] == "test"
    assert audit.summary["threshold"]["iou"] > 0.8
    assert methods["temperature"]["ece"] < methods["raw"]["ece"]
    assert (tmp_path / "evaluation" / "report.html").is_file()


def names_taken_from_pvlight(source):
    """Yield the dotted name of everything in pvlight that the source imports or reads as an attribute."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                dotted = [alias.name for alias in names]
            case ast.ImportFrom(module, names):
                dotted = [f"{module}.{alias.name}" for alias in names]
            case ast.Attribute(ast.Name(owner), attribute):
                dotted = [f"{owner}.{attribute}"]
            case _:
                dotted = []
        yield from (name for name in dotted if name.startswith("pvlight."))


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_the_examples_use_only_public_names(example):
    used = set(names_taken_from_pvlight(example.read_text(encoding="utf-8")))
    assert used
    assert used <= {f"pvlight.{name}" for name in pvlight.__all__}


def test_the_api_reference_lists_exactly_the_public_names():
    lines = (EXAMPLES.parent / "docs" / "api.md").read_text(encoding="utf-8").splitlines()
    listed = [line.removeprefix("::: pvlight.") for line in lines if line.startswith(":::")]
    assert sorted(listed) == sorted(pvlight.__all__)
