"""Sheets are one surface, and the result does not depend on how the work is cut."""

import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image
from pyproj import CRS
from rasterio import Affine

from pvlight import IncompleteError, InputError, PvlightWarning, vectorize
from tests.helpers import (
    UTM,
    blobs,
    box_mask,
    fake_model,
    photo_of,
    read_arrays,
    results,
    save_picture,
    save_raster,
    save_sheets,
)

pytestmark = pytest.mark.usefixtures("undrawn")
PHOTO = np.repeat((220 - 190 * blobs()).astype(np.uint8)[None], 3, axis=0)
AREA = shapely.Point(680_011, 5_399_992).buffer(6)


@pytest.fixture
def mapped(tmp_path):
    """Maps an image, as a mask if there is no model, and returns its `results`."""

    def run(image, model=None, **options):
        vectorize(image, model, mask=model is None, out=tmp_path / "out", **options)
        return results(tmp_path / "out")

    return run


def save_vrt(path, sheets):
    """Of one-band sheets, as gdalbuildvrt writes it."""
    sources, corners = "", []
    for sheet in sheets:
        with rasterio.open(sheet) as raster:
            x, y = np.round(~UTM * (raster.transform.c, raster.transform.f)).astype(int)
            size, dtype = f'xSize="{raster.width}" ySize="{raster.height}"', raster.dtypes[0]
            corners.append((x + raster.width, y + raster.height))
        sources += f"""<SimpleSource><SourceFilename relativeToVRT="1">{sheet.relative_to(path.parent)}
            </SourceFilename><SourceBand>1</SourceBand><SrcRect xOff="0" yOff="0" {size}/>
            <DstRect xOff="{x}" yOff="{y}" {size}/></SimpleSource>""".replace("\n            ", "")
    width, height = np.max(corners, axis=0)
    path.write_text(
        f"""<VRTDataset rasterXSize="{width}" rasterYSize="{height}"><SRS>EPSG:25832</SRS>
        <GeoTransform>{str(UTM.to_gdal())[1:-1]}</GeoTransform>
        <VRTRasterBand dataType="{"Byte" if dtype == "uint8" else dtype}" band="1">{sources}</VRTRasterBand>
        </VRTDataset>"""
    )
    return path


@pytest.mark.parametrize("outline", ["straight", "traced"])
@pytest.mark.parametrize(("is_hard", "seed"), [(False, 0), (True, 1)])
def test_the_block_size_does_not_change_a_byte(mapped, tmp_path, outline, is_hard, seed):
    field = blobs(seed=seed)
    image = save_raster(tmp_path / "a.tif", (field > 0.5).astype(np.uint8) if is_hard else field)
    options = {"outline": outline, "min_area_m2": 0.01}
    whole = mapped(image, **options)
    polygons, _ = read_arrays(tmp_path / "out")
    assert shapely.is_valid(polygons).all()
    assert shapely.union_all(polygons).area == pytest.approx(shapely.area(polygons).sum())
    assert max(polygon.bounds[2] - polygon.bounds[0] for polygon in polygons) > 20.9
    for size in (23, 149):
        assert mapped(image, **options, block_size=size) == whole


@pytest.mark.parametrize(
    ("tta", "gsd", "has_aoi"), [("d4", 0.1, False), ("adaptive", 0.083, True), ("none", 0.137, False)]
)
def test_with_a_network_neither_blocks_nor_sheets_change_a_byte_or_add_work(
    mapped, wary, tmp_path, tta, gsd, has_aoi
):
    model, aoi = fake_model(wary.network, gsd=gsd), AREA if has_aoi else None

    def run(image, **options):
        wary.calls.clear()
        arrays, summary = mapped(image, model, tta=tta, probabilities=True, aoi=aoi, **options)
        found = arrays, summary | {"imagery": None}
        with rasterio.open(tmp_path / "out" / "probabilities.tif") as raster:
            return found, raster.read().tobytes(), raster.transform, sum(wary.calls)

    whole = run(save_raster(tmp_path / "a.tif", PHOTO))
    assert whole[-1] > 0
    assert run(tmp_path / "a.tif", block_size=64) == whole
    assert run(save_sheets(tmp_path / "sheets", PHOTO, overlap=7), block_size=128) == whole


def test_blocks_done_apart_give_what_they_give_together(mapped, wary, tmp_path, monkeypatch):
    image, model = save_raster(tmp_path / "a.tif", PHOTO), fake_model(wary.network)
    together = mapped(image, model, block_size=64)
    monkeypatch.setattr("pvlight.mapping.pipeline._SQUARE", 2)
    assert mapped(image, model, block_size=64) == together


def test_a_folder_files_in_any_order_and_a_vrt_are_the_one_file(mapped, notes, tmp_path):
    whole = mapped(save_raster(tmp_path / "a.tif", blobs()))
    folder = save_sheets(tmp_path / "year=2023, [a]", blobs(), overlap=5)
    sheets = sorted(folder.iterdir())
    assert mapped([*sheets[::-1], sheets[0]]) == whole
    assert mapped(save_vrt(folder / "all.vrt", sheets)) == whole
    (folder / "north").mkdir()
    sheets[0].rename(folder / "north" / "A.TIF")
    for stray in (".DS_Store", "._0_1.tif", "readme.txt"):
        (folder / stray).write_text("no image")
    for out in (folder / "north", folder, folder, tmp_path / "elsewhere"):
        notes.clear()
        vectorize(folder, mask=True, out=out)
        assert "9 sheet(s). Not mapped as sheets: 1 .txt, 1 .vrt." in notes.text
        assert results(out) == whole


def test_the_last_sheet_by_its_links_name_covers_the_others(mapped, tmp_path):
    (tmp_path / "links").mkdir()
    for link, name, pixels in (("1.tif", "z.tif", 1 - box_mask()), ("2.tif", "a.tif", box_mask())):
        (tmp_path / "links" / link).symlink_to(save_raster(tmp_path / name, 0.1 + 0.8 * pixels))
    assert mapped(tmp_path / "links")[1]["area_m2"] == 32


def test_the_void_of_one_sheet_does_not_cover_another(mapped, tmp_path):
    whole = mapped(save_raster(tmp_path / "a.tif", blobs()))
    collar = save_raster(tmp_path / "b.tif", np.full((50, 50), -1, np.float32), nodata=-1)
    assert mapped([tmp_path / "a.tif", collar]) == whole


@pytest.mark.parametrize("as_vrt", [False, True])
def test_gaps_are_not_read(mapped, tmp_path, as_vrt):
    far = Affine.translation(300_000, 200_000)
    sheets = [
        save_raster(tmp_path / name, box_mask(), place)
        for name, place in (("a.tif", UTM), ("b.tif", UTM * far))
    ]
    sheets = [save_vrt(tmp_path / "a.vrt", sheets)] if as_vrt else sheets
    assert "Blocks: 2\n" in str(vectorize(sheets, mask=True, dry_run=True))
    mapped(sheets)
    assert [polygon.bounds[0] for polygon in read_arrays(tmp_path / "out")[0]] == [680_002, 710_002]


def test_tiles_of_nodata_are_not_predicted(mapped, wary, tmp_path):
    photo = np.pad(photo_of(box_mask((40, 40), (5, 25), (5, 25))), [(0, 0), (0, 400), (0, 400)])
    assert (
        mapped(save_raster(tmp_path / "a.tif", photo, nodata=0), fake_model(wary.network), tta="none")[1][
            "tiles"
        ]
        == 1
    )
    assert wary.calls == [1]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"crs": "EPSG:25833"}, "UTM zone 33N"),
        ({"crs": None}, "name no coordinate system"),
        ({"transform": UTM * Affine.scale(2)}, "0.2 m, against 0.1 m"),
        ({"transform": UTM * Affine.scale(1.01)}, "0.101 m, against 0.1 m"),
        ({"transform": UTM * Affine.scale(1, -1)}, "or rotation"),
        ({"transform": None, "crs": None}, "have no position"),
        ({"pixels": box_mask().astype(np.float32)}, r"another data type than .*a\.tif \(uint8\)"),
    ],
)
def test_sheets_that_do_not_belong_together_are_named_before_any_work(mapped, tmp_path, other, message):
    sheets = (
        save_raster(tmp_path / "a.tif", box_mask()),
        save_raster(tmp_path / "b.tif", **{"pixels": box_mask()} | other),
    )
    with pytest.raises(InputError, match=message) as error:
        mapped(sheets)
    assert f": {sheets[1]}." in str(error.value)
    assert not (tmp_path / "out").exists()


def test_pictures_with_world_files_are_sheets_and_one_between_pixels_warns(mapped, tmp_path):
    for name, part, x in (("a", box_mask()[:, :60], 680_000.05), ("b", box_mask()[:, 60:], 680_006.08)):
        save_picture(tmp_path / "in" / f"{name}.png", part)
        (tmp_path / "in" / f"{name}.pgw").write_text(f"0.1\n0\n0\n-0.1\n{x}\n5399999.95\n")
        (tmp_path / "in" / f"{name}.prj").write_text(
            CRS(25832).to_wkt("WKT1_ESRI" if name == "a" else "WKT1_GDAL")
        )
    with pytest.warns(PvlightWarning, match=r"0\.30 px, for .*b\.png"):
        assert mapped(tmp_path / "in")[1]["arrays"] == 1


def test_a_mask_with_1_in_one_block_and_255_in_another_is_refused(mapped, tmp_path):
    mask = box_mask(rows=(5, 25)) + box_mask(rows=(70, 90)) * 255
    image = save_raster(tmp_path / "a.tif", mask)
    with pytest.raises(InputError, match="integers 0, 1, 255"):
        mapped(image, block_size=64)


@pytest.mark.parametrize("palette", [[255, 255, 255, 255, 0, 0], [0, 0, 0, 255, 255, 255]])
def test_a_palette_reads_the_same_in_a_block_of_one_colour(mapped, tmp_path, palette):
    picture = Image.fromarray(box_mask())
    picture.putpalette(palette)
    picture.save(tmp_path / "a.png")
    assert mapped(tmp_path / "a.png", gsd=0.1, block_size=16)[1]["area_m2"] == 32


@pytest.mark.parametrize("damage", ["header", "pixels", "gone from a VRT", "pixels in a VRT"])
def test_an_unreadable_sheet_is_named_the_rest_is_kept_and_mending_it_completes_the_map(
    mapped, notes, tmp_path, damage
):
    folder = save_sheets(tmp_path / "sheets", blobs())
    image = save_vrt(tmp_path / "a.vrt", sorted(folder.iterdir())) if "VRT" in damage else folder
    whole, sheet = mapped(image), folder / "1_1.tif"
    intact, holed = sheet.read_bytes(), blobs()
    holed[64:128, 80:160] = np.nan
    expected = mapped(save_raster(tmp_path / "holed.tif", holed))[0]
    sheet.write_bytes(intact[: 5 if damage == "header" else 1000])
    if "gone" in damage:
        sheet.unlink()

    with pytest.warns(PvlightWarning, match=r"1_1\.tif"), pytest.raises(IncompleteError):
        mapped(image, block_size=64)
    found, summary = results(tmp_path / "out")
    assert (found, summary["complete"], summary["unreadable"]) == (expected, False, ["1_1.tif"])
    sheet.write_bytes(intact)
    assert mapped(image, block_size=64) == whole
    assert "Resuming" in notes.text


@pytest.mark.parametrize("has_failed_before", [False, True])
def test_a_sheet_that_is_gone_is_never_empty_ground_while_another_vrt_is_open(
    mapped, tmp_path, has_failed_before
):
    """GDAL then remembers that the sheet failed, and gives zeros for it in silence."""
    folder, other = (save_sheets(tmp_path / name, blobs()) for name in ("sheets", "other"))
    image, sheet = save_vrt(tmp_path / "a.vrt", sorted(folder.iterdir())), folder / "1_1.tif"
    image.write_text(image.read_text().replace("<SourceFilename", '<SourceFilename shared="0"'))
    whole = mapped(image)
    with rasterio.open(save_vrt(tmp_path / "other.vrt", sorted(other.iterdir()))) as held:
        held.read()
        sheet.rename(tmp_path / "away.tif")
        if has_failed_before:
            with rasterio.open(image) as own, pytest.raises(rasterio.RasterioIOError):
                own.read()
        with pytest.warns(PvlightWarning), pytest.raises(IncompleteError):
            mapped(image, block_size=64)
        assert results(tmp_path / "out")[1]["unreadable"] == ["1_1.tif"]
        (tmp_path / "away.tif").rename(sheet)
        assert mapped(image, block_size=64) == whole


def test_a_lone_truncated_raster_is_an_error_that_leaves_the_earlier_results(mapped, tmp_path):
    image = save_raster(tmp_path / "a.tif", blobs())
    before, files = mapped(image), {path.name for path in (tmp_path / "out").iterdir()}
    image.write_bytes(image.read_bytes()[:50_000])
    with pytest.raises(InputError, match=r"a\.tif cannot be read as an image"):
        mapped(image, block_size=32)
    assert results(tmp_path / "out") == before
    assert {path.name for path in (tmp_path / "out").iterdir()} == {*files, ".pvlight-work"}
