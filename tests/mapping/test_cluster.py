"""Real Dask workers, each a process of its own."""

import os
import socket
from dataclasses import replace

import numpy as np
import pytest
import rasterio
from distributed import Client, LocalCluster

from pvlight import InputError, load_model, vectorize
from pvlight.mapping.store import Store
from tests.helpers import RELEASED, TINY_CHECKPOINT, TINY_ONNX, blobs, results, save_raster, save_sheets

pytestmark = pytest.mark.usefixtures("undrawn")


@pytest.fixture(scope="module")
def cluster():
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster, set_as_default=False) as client:
        yield client


@pytest.mark.parametrize(
    ("checkpoint", "is_only_in_memory", "count"), [(TINY_ONNX, True, 2), (TINY_CHECKPOINT, False, 1)]
)
def test_local_workers_give_the_arrays_of_one_process(checkpoint, is_only_in_memory, count):
    model = load_model(checkpoint, tta="none", precision=32)
    model = replace(model, file=None) if is_only_in_memory else model
    alone, together = (
        vectorize(RELEASED / "scene.tif", model, block_size=64, probabilities=True, workers=workers)
        for workers in (None, count)
    )
    assert len(alone.arrays) == len(together.arrays) == 5
    assert (alone.arrays.symmetric_difference(together.arrays).area <= 1e-3 * alone.arrays.area).all()
    assert alone.summary["tiles"] == together.summary["tiles"] == 32
    with rasterio.open(alone.probabilities) as one, rasterio.open(together.probabilities) as other:
        # The order of a convolution's sums depends on the number of threads.
        assert np.allclose(one.read(), other.read(), atol=1e-4)


@pytest.mark.parametrize("loses_a_worker", [False, True])
def test_a_joined_cluster_gives_the_bytes_of_one_process(cluster, tmp_path, monkeypatch, loses_a_worker):
    sheets, save, victims = save_sheets(tmp_path / "sheets", blobs()), Store.save, []
    vectorize(sheets, mask=True, out=tmp_path / "alone")

    def save_and_kill(self, result):
        save(self, result)
        if loses_a_worker and len(self) == 5:
            victims.append(min(cluster.run(os.getpid).values()))
            os.kill(victims[0], 9)

    monkeypatch.setattr(Store, "save", save_and_kill)
    vectorize(sheets, mask=True, out=tmp_path / "out", block_size=32, scheduler=cluster.scheduler.address)
    assert results(tmp_path / "out") == results(tmp_path / "alone")
    assert len(victims) == loses_a_worker


def test_a_workers_refusal_is_one_line(refused, cluster, tmp_path):
    image = save_raster(tmp_path / "a.tif", blobs() * 9)
    assert "not probabilities" in refused(
        "vectorize", image, tmp_path, "--mask", "--scheduler", cluster.scheduler.address
    )


def test_an_absent_scheduler_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("pvlight.mapping.cluster._CONNECT_SECONDS", 0.5)
    image, out = save_raster(tmp_path / "a.tif", blobs()), tmp_path / "out"
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        address = "tcp://{}:{}".format(*taken.getsockname())
        with pytest.raises(InputError, match=f"No Dask scheduler answers at {address}"):
            vectorize(image, mask=True, out=out, scheduler=address)
        with pytest.raises(InputError, match="Give only one"):
            vectorize(image, mask=True, out=out, scheduler=address, workers=2)
    assert not out.exists()
