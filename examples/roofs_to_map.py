"""Train a small network on one synthetic village, audit it, and map another village with it.

python examples/roofs_to_map.py OUT
"""

import sys
from pathlib import Path

import rasterio
import shapely
from geopandas import GeoDataFrame

import pvlight

# This network learns synthetic roofs in seconds. For real imagery, use "experiment=cpu".
TINY_RECIPE = [
    "model=unet_resnet18",
    "model.encoder=tu-ghostnet_050",
    "model.decoder_channels=[8,8,8]",
    "model.pretrained=false",
    "optimizer.learning_rate=0.01",
    "data.crop_size=64",
    "trainer.max_epochs=4",
    "trainer.check_val_every_n_epoch=4",
    "tta=none",
]


def main(out: Path) -> tuple[pvlight.Audit, pvlight.PVMap, GeoDataFrame]:
    labels = pvlight.synthetic_roofs(out / "labelled.tif", shape=(1280, 1280), seed=0)
    with rasterio.open(out / "labelled.tif") as image:
        labelled_area = shapely.box(*image.bounds)
    data = pvlight.tile(out / "labelled.tif", out / "data", labels, aoi=labelled_area, group_size_m=50)
    model = pvlight.train(data, out / "run", overrides=TINY_RECIPE)

    audit = pvlight.evaluate(data, model)
    audit.write(out / "evaluation")
    print(audit)

    true_arrays = pvlight.synthetic_roofs(out / "new.tif", shape=(440, 660), seed=1)
    pv_map = pvlight.vectorize(out / "new.tif", model)
    pv_map.write(out / "map", formats=["gpkg"])
    print(pv_map.arrays[["area_m2", "modules", "kwp", "existence_probability"]].head())
    print(f"The new village has {len(true_arrays)} arrays, and the map has {len(pv_map.arrays)}.")
    return audit, pv_map, true_arrays


if __name__ == "__main__":
    main(Path(sys.argv[1]))
