"""Real Dask workers, each a process of its own."""

import os
import socket

import numpy as np
import pytest
import rasterio
import shapely
from distributed import Client, LocalCluster

from pvlight.data.synthetic import village
from pvlight.mapping.store import Store
from tests.helpers import UTM, blobs, read_arrays, read_json, results, save_raster, save_sheets


@pytest.fixture(scope="module")
def cluster():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


def test_two_local_workers_give_the_arrays_of_one_process(pvlight, trained, tmp_path):
    rgb = village(150, 200, np.random.default_rng(0)).rgb
    image = save_raster(tmp_path / "a.tif", rgb, UTM * rasterio.Affine.scale(2))
    flags = ["--checkpoint", trained / "best.ckpt", "--precision", 32, "--block-size", 64, "--probabilities"]
    fields = []
    for name, more in (("alone", []), ("workers", ["--workers", 2])):
        pvlight("vectorize", image, tmp_path / name, *flags, *more)
        with rasterio.open(tmp_path / name / "probabilities.tif") as raster:
            fields.append(raster.read(1))
    # The order of a convolution's sums depends on the number of threads.
    assert np.allclose(*fields, atol=1e-4)
    assert fields[0].std() > 1e-3
    alone, workers = (shapely.union_all(read_arrays(tmp_path / name)[0]) for name in ("alone", "workers"))
    assert (alone ^ workers).area <= 1e-3 * alone.area
    assert read_json(tmp_path / "workers" / "summary.json")["tiles"] == 12


@pytest.mark.parametrize("loses_a_worker", [False, True])
def test_a_joined_cluster_gives_the_bytes_of_one_process(
    pvlight, cluster, tmp_path, monkeypatch, loses_a_worker
):
    sheets, save, victims = save_sheets(tmp_path / "sheets", blobs()), Store.save, []
    pvlight("vectorize", sheets, tmp_path / "alone", "--mask")

    def save_and_kill(self, result):
        save(self, result)
        if loses_a_worker and len(self) == 5:
            victims.append(min(cluster.run(os.getpid).values()))
            os.kill(victims[0], 9)

    monkeypatch.setattr(Store, "save", save_and_kill)
    pvlight(
        "vectorize",
        sheets,
        tmp_path / "out",
        "--mask",
        "--block-size",
        16,
        "--scheduler",
        cluster.scheduler.address,
    )
    assert results(tmp_path / "out") == results(tmp_path / "alone")
    assert len(victims) == loses_a_worker


def test_a_workers_refusal_is_one_line(refused, cluster, tmp_path):
    image = save_raster(tmp_path / "a.tif", blobs() * 9)
    assert "no probabilities" in refused(
        "vectorize", image, tmp_path, "--mask", "--scheduler", cluster.scheduler.address
    )


def test_an_absent_scheduler_is_named(refused, tmp_path, monkeypatch):
    monkeypatch.setattr("pvlight.mapping.cluster._CONNECT_SECONDS", 0.5)
    command = ["vectorize", save_raster(tmp_path / "a.tif", blobs()), tmp_path / "out", "--mask"]
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        address = "tcp://{}:{}".format(*taken.getsockname())
        assert f"No Dask scheduler answers at {address}" in refused(*command, "--scheduler", address)
    assert "Give only one" in refused(*command, "--scheduler", address, "--workers", 2)
    assert not (tmp_path / "out").exists()
