"""Runs an experiment into a folder, leaving out the rows that are already there."""

import platform
import shutil
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import jax
import numpy as np
import optax

import qjax
from qjax import sharding
from qjax.errors import QjaxError, QjaxWarning, blaming, warn
from qjax.experiment import config_file, fingerprint
from qjax.experiment.compare import Comparison, describe, noting_warnings
from qjax.experiment.config import OWN_FORMAT, Entry, Experiment, Zoo
from qjax.experiment.costs import file_cost
from qjax.experiment.report import Report, Row
from qjax.experiment.scratch import FromScratch
from qjax.experiment.sources import Sources, open_sources, trained
from qjax.experiment.store import Store
from qjax.files import write_text
from qjax.formats import load, save
from qjax.kernels.dot import BFLOAT16
from qjax.metrics.definitions import box_decoding
from qjax.readings.integer import IntegerModel
from qjax.readings.simulated import SimulatedModel
from qjax.targets import RUNTIMES
from qjax.training.checkpoint import checkpointing
from qjax.verification.verify import verify


def run_experiment(
    experiment: Experiment,
    out: Path,
    shard: tuple[int, int] = (0, 1),
    on_row: Callable[[Row, bool], None] = lambda row, reused: None,
) -> Report:
    """Runs shard i of n, and returns its rows. The files in `out` hold the rows of every shard so far."""
    with sharding.data_parallel(), ExitStack() as stack:
        if precision := experiment.config.precision:
            stack.enter_context(
                jax.default_matmul_precision(BFLOAT16 if precision == "bfloat16" else precision)
            )
        run = _Run(experiment, out)
        if run.store:
            stack.enter_context(run.store.running(fingerprint.of_values(list(run.keys.values()))))
        rows = experiment.rows(shard)
        if not all(run.is_done(entry, seed) for entry, seed in rows):
            run.start()
        run.write_config()
        run.publish()
        finished = []
        for entry, seed in rows:
            row, reused = run.finish(entry, seed)
            if run.store:
                on_row(row, reused)
                finished.append(row)
        run.publish(page=True)
    return Report(finished)


def _opened(experiment: Experiment) -> Sources:
    """If a file is missing, the error quotes the config's header."""
    try:
        return open_sources(experiment.config)
    except QjaxError as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, FileNotFoundError):
            cause = cause.__context__
        if cause and experiment.header:
            raise QjaxError(f"{error} The config says:\n{experiment.header}") from None
        raise


class _Run:
    """With several processes, all compute, and only the first has a `store`."""

    def __init__(self, experiment: Experiment, out: Path) -> None:
        self.experiment, config = experiment, experiment.config
        self.sources = sources = _opened(experiment)
        model, data, metric, _ = sources
        self.comparison = (
            FromScratch(sources, experiment)
            if config.from_scratch
            else Comparison(model, data.get("calibration"), data["evaluation"], data.get("train"), metric)
        )
        self._check_entries()
        self.data_hashes = {use: data.fingerprint() for use, data in sources.data.items()}
        self.shared = fingerprint.of_values(
            fingerprint.of_code(),
            config.model if isinstance(config.model, Zoo) else fingerprint.of_model(sources.model),
            self.data_hashes,
            config.from_scratch,
            [code.python for code in config.user_code],
            model.graph.output_kinds,
            getattr(config.metric, "python", config.metric),
            isinstance(metric, dict) and np.asarray(box_decoding(metric).anchor_boxes).tolist(),
            [fingerprint.of_files(code.files()) for code in config.user_code],
        )
        self.keys = {
            (entry.name, seed): fingerprint.of_values(
                self.shared, entry.name, entry.recipe.to_config(), entry.export, entry.fitting, seed
            )
            for entry, seed in experiment.rows()
        }
        self.store = Store(out.expanduser()) if sharding.is_first_process() else None
        self.noisiest: tuple[float, dict[str, SimulatedModel]] = (np.inf, {})

    def start(self) -> None:
        if (
            isinstance(choice := self.experiment.config.model, Zoo)
            and not self.experiment.config.from_scratch
        ):
            self.comparison.start()  # on the untrained model, so that bad data is found before training
            self.comparison.model = trained(choice, self.sources, self.data_hashes["train"], self.store)
        self.comparison.start()

    def is_done(self, entry: Entry, seed: int) -> bool:
        row = self.store and self.store.get(self.keys[entry.name, seed])
        return bool(sharding.from_first_process(np.int32(bool(row and not row.get("error")))))

    def finish(self, entry: Entry, seed: int) -> tuple[Row, bool]:
        """The row, and whether it was there already."""
        key, store = self.keys[entry.name, seed], self.store
        with store.lock(key) if store else ExitStack():
            if self.is_done(entry, seed):
                return (store and store.get(key)) or {}, True
            self._train_float(seed)
            with checkpointing(store.checkpoints(key) if store else None):
                row, sim, integer, _ = self.comparison.run(entry.name, entry.recipe, seed)
            if store is None:
                return row, False
            if sim is not None and integer is not None:
                with noting_warnings(row):
                    self._save(store, entry, integer, row)
                if row["sqnr"] is not None and row["sqnr"] < self.noisiest[0]:  # the page diagnoses that one
                    self.noisiest = (row["sqnr"], {entry.name: sim})
            store.put(key, row)
            if not row.get("error"):
                shutil.rmtree(store.checkpoints(key), ignore_errors=True)
        self.publish()
        return row, False

    def publish(self, page: bool = False) -> None:
        """Writes the results of every finished row."""
        if (store := self.store) is None:
            return
        with store.lock("folder"):
            rows = [row for key in self.keys.values() if (row := store.get(key))]
            report = Report(rows, simulated=self.noisiest[1], data=self.comparison.sample)
            report.write_results(store.folder)
            # A run that had nothing to do has no model to diagnose, so it restores the fuller page.
            if not store.restore_page() and page and rows:
                with sharding.data_parallel(jax.local_devices()[:1]):
                    store.put_page(report.write_html)

    def write_config(self) -> None:
        if self.store is None:
            return
        environment = {
            "qjax": qjax.__version__,
            "python": platform.python_version(),
            **{module.__name__: module.__version__ for module in (jax, np, optax)},
            "platform": platform.platform(),
            "device": jax.devices()[0].device_kind,
            "devices": jax.device_count(),
            "processes": jax.process_count(),
        }
        added = {"seeds": list(self.experiment.config.seeds), "environment": environment}
        write_text(self.store.folder / "resolved.yaml", config_file.dump(self.experiment.tree | added))

    def _train_float(self, seed: int) -> None:
        """Its last checkpoint stays, so that other shards and later runs need not train it again."""
        if isinstance(self.comparison, FromScratch) and seed not in self.comparison.baselines:
            key, store = f"float-{fingerprint.of_values(self.shared, seed)}", self.store
            folder = store.checkpoints(key) if store else None
            with store.lock(key) if store else ExitStack(), checkpointing(folder):
                self.comparison.train_float(seed)

    def _check_entries(self) -> None:
        """A grid may well hold points that cannot run. They fail as rows, unless all of its points do."""
        entries = self.experiment.entries
        left = Counter(entry.sweep for entry in entries)
        for entry in entries:
            if entry.export not in (None, OWN_FORMAT):
                RUNTIMES[f".{entry.export}"].check_installed()
            quiet = warnings.catch_warnings(action="ignore", category=QjaxWarning)
            try:
                with blaming(f"Recipe {entry.name!r}"), quiet:
                    self.comparison.check(entry.recipe)
            except QjaxError:
                left[entry.sweep] -= 1
                if entry.sweep is None or not left[entry.sweep]:
                    raise

    def _save(self, store: Store, entry: Entry, integer: IntegerModel, row: Row) -> None:
        """Saves the model, and exports and verifies it if asked. A failure to write stops the run."""
        written = {}
        for column, suffix in (("model", OWN_FORMAT), ("export", entry.export)):
            if suffix is None:
                continue
            file = store.model_file(entry.name, row["seed"], suffix)
            try:
                save(integer, file)
                written[file.suffix] = file
                row[column] = file.relative_to(store.folder).as_posix()
                if column == "export":
                    self._verify(file, integer, row)
            except Exception as error:
                if isinstance(error, OSError) or isinstance(error.__cause__, OSError):
                    raise
                if column == "export":
                    row["error"] = f"The export failed: {describe(error)}"
                else:
                    warn(f"The model was not saved: {describe(error)}")
        row |= file_cost(integer, written)

    def _verify(self, file: Path, integer: IntegerModel, row: Row) -> None:
        if file.suffix[1:] == OWN_FORMAT:
            row["export_runtime"], row["export_float_nodes"] = f"qjax {qjax.__version__}", row["float_ops"]
            row["export_mismatches"] = self.comparison.mismatches(integer, load(file))
            return
        found = verify(file, self.sources.data["evaluation"], integer)
        row["export_runtime"], row["export_mismatches"] = found.runtime, found.mismatches
        row["export_float_nodes"] = list(found.float_nodes)
        if found.mismatches:
            warn(" ".join(str(found).splitlines()))
