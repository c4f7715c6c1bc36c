"""Real Dask workers, each a process of its own."""

import asyncio
import os
import socket
from dataclasses import replace

import numpy as np
import pytest
import rasterio
from distributed import Client, LocalCluster, Worker

from pvlight import InputError, PvlightError, load_model, vectorize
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
def test_local_workers_give_the_arrays_of_one_process(checkpoint, is_only_in_memory, count, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    model = load_model(checkpoint, tta="none", precision=32)
    model = replace(model, file=None) if is_only_in_memory else model
    environment = dict(os.environ)
    alone, together = (
        vectorize(RELEASED / "scene.tif", model, block_size=64, probabilities=True, workers=workers)
        for workers in (None, count)
    )
    assert os.environ == environment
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


@pytest.fixture
def lone_worker(monkeypatch):
    """A client whose scheduler and one worker are threads of this process, and that worker."""
    monkeypatch.setattr("pvlight.mapping.cluster._POLL_SECONDS", 0.02)
    here = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **here) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client, cluster.workers[0]


@pytest.mark.parametrize("moment", ["among the tasks", "before its result is fetched"])
def test_a_job_without_workers_ends_and_can_be_resumed(lone_worker, notes, tmp_path, monkeypatch, moment):
    (client, worker), save, fetched = lone_worker, Store.save, []
    job = {"image": save_raster(tmp_path / "a.tif", blobs()), "mask": True, "block_size": 32}

    def save_and_close(self, result):
        save(self, result)
        client.sync(worker.close)
        monkeypatch.setattr("pvlight.mapping.cluster._LOST_SECONDS", 0)

    async def close_and_fetch(task):
        fetched.append(task)
        if len(fetched) == 4:
            while not task.done():
                await asyncio.sleep(0.01)
            await asyncio.to_thread(client.sync, worker.close)
            monkeypatch.setattr("pvlight.mapping.cluster._LOST_SECONDS", 0)
        return await task

    if moment == "among the tasks":
        monkeypatch.setattr(Store, "save", save_and_close)
    else:
        monkeypatch.setattr("pvlight.mapping.cluster._fetched", close_and_fetch)
    with pytest.raises(PvlightError, match=r"No worker.*same command"):
        vectorize(**job, out=tmp_path / "out", scheduler=client.scheduler.address)
    monkeypatch.setattr(Store, "save", save)
    assert vectorize(**job, out=tmp_path / "out").arrays.equals(vectorize(job["image"], mask=True).arrays)
    assert "Resuming" in notes.text


def test_a_worker_that_returns_on_its_port_goes_on(lone_worker, tmp_path, monkeypatch):
    (client, worker), save, returned = lone_worker, Store.save, []
    job = {"image": save_raster(tmp_path / "a.tif", blobs()), "mask": True, "block_size": 32}
    expected, address, port = vectorize(job["image"], mask=True).arrays, worker.address, worker.port

    async def restart():
        await worker.close()
        here = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
        return await Worker(client.scheduler.address, nthreads=1, port=port, **here)

    def restart_and_save(self, result):
        if not returned:
            returned.append(client.sync(restart))
        save(self, result)

    monkeypatch.setattr(Store, "save", restart_and_save)
    assert vectorize(**job, scheduler=client.scheduler.address).arrays.equals(expected)
    assert returned[0].address == address
    client.sync(returned[0].close)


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
