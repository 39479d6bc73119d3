"""Loads a model folder, and predicts with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from locum.cohort.output import file_stems, write_csv
from locum.cohort.table import Row, normalised_name, read_table, row_of_scans
from locum.errors import InputError, Problems, StorageError, quoted_list
from locum.images.signature import pixel_digest
from locum.images.stats import ImageStats, image_stats
from locum.inference.ood import grid_pixel, ood_warnings
from locum.inference.sliding_window import Network
from locum.inference.swaps import swap_warnings
from locum.model.manifest import SHIPPED_RETINA, Location, Manifest, ModelFolder, open_model
from locum.model.resume_log import open_resume_log
from locum.model.row_keys import file_stamp, row_keys
from locum.progress import Progress
from locum.tasks.contract import Json, Predictor


@dataclass(frozen=True)
class Model:
    """A saved model that is ready to predict."""

    folder: ModelFolder
    predictor: Predictor
    networks: Sequence[Network]
    version: str = ""  # It changes with the weights' files and the precision, so that a resumed prediction notices.

    @property
    def manifest(self) -> Manifest:
        return self.folder.manifest

    def __repr__(self) -> str:
        return f"{self.predictor.title}: {len(self.networks)} network(s) of the {self.manifest.arm} arm"

    def predict(
        self,
        cases: Location | Mapping[str, Location],
        out: Location | None = None,
        *,
        saliency: bool = False,
        synthetic: bool = False,
        progress: Progress | None = None,
    ) -> list[Json]:
        """Predict cases, and give the rows of predictions.csv. A case that fails has the reason as its `status`.

        Args:
            cases: A table, or one case as {column: file}.
            out: A folder for predictions.csv and the maps. Without it, the rows hold the maps as arrays.
            saliency: Whether a classifier also writes occlusion maps.
            synthetic: Whether an anomaly model also writes the synthetic healthy images.
        """
        progress = progress or Progress()
        folder = None if out is None else Path(out)
        extras = [name for name, is_asked in (("saliency", saliency), ("synthetic", synthetic)) if is_asked]
        for name in extras:
            if name not in self.predictor.extras:
                raise InputError(f"This {self.manifest.task} model has no {name} map. Leave out --{name}.")
        if saliency and folder is None:
            raise InputError("Saliency maps are files, so they need `out`.")
        rows = self._rows(cases)
        progress.begin("Predicting", len(rows))
        if folder:
            return self._predict_into(folder, rows, extras, progress)
        results = []
        for row in rows:
            results.append(self._predict_row(row, None, extras))
            progress.advance()
        return results

    def infer(self, row: Row, reference_column: str | None = None) -> Any:
        """Run the predictor on a row, and refuse the row if a network's output is not finite."""
        networks = [partial(_run_checked, network, row) for network in self.networks]
        return self.predictor.infer(row, networks, reference_column)

    def _predict_into(self, folder: Path, rows: Sequence[Row], extras: Sequence[str], progress: Progress) -> list[Json]:
        identity = sha256(repr((self.manifest.model_dump_json(), extras)).encode()).hexdigest()
        results = []
        read = [*self.predictor.reads, *self.predictor.may_read]
        with open_resume_log(folder, identity, progress) as log:
            stems = file_stems(row.case for row in rows)  # A case that is added to the table may change another's.
            keys = [key + stems[row.case] for row, key in zip(rows, row_keys(rows, read, self.version), strict=True)]
            kept = [log.finished(row.case, key) for row, key in zip(rows, keys, strict=True)]
            if done := sum(map(bool, kept)):
                progress.say(f"Resuming: {done} of {len(rows)} cases are done.")
            # All at once, since a stale file's name may now be another case's.
            log.remove_outputs(row.case for row, result in zip(rows, kept, strict=True) if not result)
            for row, key, result in zip(rows, keys, kept, strict=True):
                if not result:
                    result = self._predict_row(row, folder / stems[row.case], extras)
                    if result["status"] == "ok":
                        log.add(key, result, stems[row.case])
                results.append(result)
                progress.advance()
            columns = ["case", "status", "warning", *self.predictor.writes]
            columns += [name for each in results for name in each]
            write_csv(folder / "predictions.csv", results, list(dict.fromkeys(columns)))
        return results

    def _rows(self, cases: Location | Mapping[str, Location]) -> list[Row]:
        if isinstance(cases, Mapping):
            needed, optional = self.predictor.reads, self.predictor.may_read
            given_names = set(map(normalised_name, cases)) - set(map(normalised_name, optional))
            if given_names != set(map(normalised_name, needed)):
                extras = f" (and {quoted_list(optional)}, if given)" if optional else ""
                given = quoted_list(cases)
                raise InputError(f"This model reads {quoted_list(needed)}{extras}, but was given {given}. Give those.")
            return [row_of_scans({column: Path(path) for column, path in cases.items()})]
        problems = Problems()
        table = read_table(Path(cases), problems, needs_patients=False)
        problems.add(*table.missing(self.predictor.reads))
        problems.raise_any()
        return table.rows

    def _predict_row(self, row: Row, stem: Path | None, extras: Sequence[str]) -> Json:
        result = {"case": row.case, "status": "ok", "warning": ""}
        if empty := [column for column in self.predictor.reads if not row[column]]:
            return result | {"status": f"{row.place(empty[0])}: the cell is empty, and the model needs it."}
        try:
            inference = self.infer(row)
            cells = self.predictor.to_cells(inference, stem, extras)
        except StorageError:
            raise
        except MemoryError:
            return result | {"status": f"{row.place()}: memory ran out. Free some, or use a larger machine."}
        except InputError as error:
            return result | {"status": " ".join(error.problems)}
        cells = {name: value.name if isinstance(value, Path) else value for name, value in cells.items()}
        stats = {column: image_stats(scan) for column, scan in inference.scans.items()}
        digests = {column: pixel_digest(scan) for column, scan in inference.scans.items()}
        warnings = [*self.warnings(stats, digests), cells.get("warning", "")]
        return result | cells | {"warning": " ".join(warnings).strip()}

    def warnings(self, stats: Mapping[str, ImageStats], digests: Mapping[str, str]) -> list[str]:
        """Give the reasons to distrust a result, from its scans' statistics and pixel digests by column."""
        manifest, config = self.manifest, self.folder.config
        inputs = set(map(normalised_name, [*self.predictor.reads, *self.predictor.may_read]))
        # Match is trained on single photographs, so its two columns are not among these, and may hold the same one.
        trained = {column: each for column, each in digests.items() if normalised_name(column) in manifest.ood_ranges}
        found = swap_warnings(stats, trained, [pair for pair in manifest.column_pairs if inputs >= set(pair.columns)])
        if seen := [column for column, digest in digests.items() if manifest.has_seen(digest)]:
            found.append(f"The model was trained on this very scan ({quoted_list(seen)}), so the result flatters it.")
        grid = getattr(getattr(config, "preprocessing", None), "grid", None)
        for column, each in stats.items():
            found += [f"'{column}': {notice}." for notice in each.notices]
            ranges = manifest.ood_ranges.get(normalised_name(column), {})
            pixel = grid_pixel(grid, ranges, has_roi=bool(getattr(config, "roi", None)))
            if reasons := ood_warnings(each, ranges, manifest.ood_margins, pixel):
                found.append(f"'{column}' is unlike the training scans: {'; '.join(reasons)}.")
        return found


def _run_checked(network: Network, row: Row, *arrays: np.ndarray) -> Sequence[np.ndarray]:
    """Run a network, and check its outputs before a threshold or a cast to bytes can hide a NaN."""
    outputs = network(*arrays)
    if not all(np.isfinite(output).all() for output in outputs):
        raise InputError(
            f"{row.place()}: the network gave NaN or infinite values. Look for extreme values in the scan, and try"
            " --precision fp32. If every case fails, the weights are damaged: copy or train the model again."
        )
    return outputs


def load_model(folder: Location, device: str = "auto", precision: str = "auto") -> Model:
    """Open a saved model. Nothing is downloaded, and nothing in the folder is run as code.

    Args:
        folder: A model folder, an export, or `shipped-retina`.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `mps`.
        precision: `bf16` or `fp32`. With `auto`, segmentation uses bf16 where that is fast.
    """
    model = open_model(folder)
    predictor = model.task.predictor(model.config)
    if precision not in ("auto", "bf16", "fp32"):
        raise InputError(f"--precision {precision} is unknown. Choose auto, bf16 or fp32.")
    weights = [file_stamp(file) for file in model.files]
    if model.manifest.runtime == "onnx":
        if device not in ("auto", "cpu") or precision == "bf16":
            raise InputError("An export runs on the CPU in fp32. Leave out --device and --precision.")
        from locum.model.onnx_runtime import load_graph

        return Model(model, predictor, [load_graph(file) for file in model.files], repr(weights))
    from locum.model.pytorch import load_network
    from locum.training.hardware import find_device, uses_bf16

    precision = "fp32" if precision == "auto" and not predictor.tolerates_bf16 else precision
    version = repr((weights, bool(weights) and uses_bf16(find_device(device), precision)))
    return Model(model, predictor, [load_network(model, file, device, precision) for file in model.files], version)


def load_matcher(folder: Location, device: str) -> Model:
    model = load_model(folder, device)
    if model.manifest.task != "match":
        raise InputError(f"{folder} is a {model.manifest.task} model. Registering needs one from 'locum train match'.")
    return model


def register(
    fixed: Location,
    moving: Location,
    out: Location | None = None,
    *,
    points: Location | None = None,
    model: Location = SHIPPED_RETINA,
    device: str = "auto",
) -> Json:
    """Register two retinal photographs, and give the row of predictions.csv. Its `status` says if they were refused.

    Args:
        fixed: The photograph that stays as it is.
        moving: The photograph that is warped onto it.
        out: A folder for the results. Without it, the row holds the pictures and the transform themselves.
        points: A table of `moving_x` and `moving_y`, to map into the fixed photograph.
        model: A model from `locum train match`, in place of the one that comes with Locum.
    """
    files = {"fixed": fixed, "moving": moving} | ({"points": points} if points else {})
    return load_matcher(model, device).predict(files, out)[0]
