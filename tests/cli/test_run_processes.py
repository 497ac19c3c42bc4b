"""`qjax run` in real processes: killed, on several devices, and as a cluster on loopback."""

import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import qjax
from tests.experiment.tiny import examples, rows, untimed, write_experiment

pytestmark = pytest.mark.long

# Logs each training step's number and devices, and dies at the point that its first argument names.
CHILD = """
import faulthandler, os, signal, sys
faulthandler.dump_traceback_later(240, exit=True)  # a stuck cluster ignores SIGTERM
from qjax.cli import main, run, shared

def start_jax(*arguments):
    shared.start_jax(*arguments)
    from qjax.experiment import fingerprint, report, store
    from qjax.training import checkpoint
    checkpoint.INTERVAL_SECONDS = checkpoint.WORK_PER_SAVE = 0
    fingerprint.of_code = lambda: "fixed"
    report.Report.write_html = lambda _, path: path.write_text("page")
    save, put = checkpoint.Checkpoints.save_if_due, store.Store.put

    def reach(point):
        print("reached", point, flush=True)
        if point == sys.argv[1]:
            os.kill(os.getpid(), signal.SIGKILL)

    def save_some(self, done, state):
        reach(f"step:{self._folder and self._folder.name}:{done}")
        print("devices", len(next(iter(state[0]["scales"].values())).devices()), flush=True)
        if done == 3:
            save(self, done, state)

    checkpoint.Checkpoints.save_if_due = save_some
    store.Store.put = lambda self, key, row: (reach("put:" + row["recipe"]), put(self, key, row))

run.start_jax = start_jax
main(["run", *sys.argv[2:]])
"""
RECIPES = {"plain": {}, "trained": {"ranges": {"learned": {"steps": 5}}, "train": {"steps": 5}}}


def start(config, out, *options, kill="never", **environment):
    shared = {"JAX_COMPILATION_CACHE_DIR": str(config.parent / "cache"), "JAX_PLATFORMS": "cpu"}
    shared |= {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "no_proxy": "127.0.0.1"}
    command = [sys.executable, "-c", CHILD, kill, str(config), "--out", str(out), *options]
    return subprocess.Popen(command, env=os.environ | shared | environment, stdout=subprocess.PIPE, text=True)


def finish(process, status=0):
    try:
        log, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == status
    return log


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experiment")
    config = write_experiment(folder, RECIPES)
    finish(start(config, folder / "out"))
    return config, folder / "out"


def test_a_killed_run_resumes_to_the_same_results(unbroken, tmp_path):
    config, expected = unbroken
    finish(start(config, tmp_path, kill="put:plain"), -signal.SIGKILL)
    finish(start(config, tmp_path, kill="step:0:4"), -signal.SIGKILL)
    assert [row["recipe"] for row in rows(tmp_path)] == ["plain"]
    log = finish(start(config, tmp_path, kill="step:1:5"), -signal.SIGKILL)
    assert "put:plain" not in log and "step:0:3" not in log and "step:1:1" in log
    log = finish(start(config, tmp_path))
    assert "step:1:3" not in log and "step:1:4" in log
    assert untimed(tmp_path) == untimed(expected)


def assert_like_one_device(out, expected):
    for row, other in zip(rows(out), rows(expected), strict=True):
        ours, theirs = qjax.load(out / row["model"]), qjax.load(expected / other["model"])
        for name, scale in theirs.scales.items():
            np.testing.assert_allclose(ours.scales[name], scale, rtol=1e-4)
        assert (row["integer"], row["mismatches"]) == (qjax.evaluate(ours, examples()), 0)


def test_four_devices_equal_one(unbroken, tmp_path):
    config, expected = unbroken
    assert "devices 4" in finish(start(config, tmp_path, JAX_NUM_CPU_DEVICES="4"))
    assert_like_one_device(tmp_path, expected)


def test_two_processes_equal_one(unbroken, tmp_path):
    config, expected = unbroken
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    options = ["--coordinator", address, "--process"]
    processes = [
        start(config, tmp_path / f"{i}", *options, f"{i}/2", JAX_COORDINATOR_BIND_ADDRESS=address)
        for i in range(2)
    ]
    try:
        assert all("devices 2" in finish(process) for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert not (tmp_path / "1").exists()
    assert_like_one_device(tmp_path / "0", expected)
