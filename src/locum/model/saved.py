"""Loads a model folder, and predicts with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from locum.cohort.output import file_stem, write_csv
from locum.cohort.table import Row, normalised_name, read_table, row_of_scans
from locum.errors import InputError, Problems, StorageError, quoted_list
from locum.images.stats import ImageStats, image_stats
from locum.inference.ood import ood_warnings
from locum.inference.sliding_window import Network
from locum.model.manifest import SHIPPED_RETINA, Location, Manifest, ModelFolder, open_model
from locum.model.resume_log import open_resume_log
from locum.progress import Progress
from locum.tasks.contract import Json, Predictor


@dataclass(frozen=True)
class Model:
    """A saved model that is ready to predict."""

    folder: ModelFolder
    predictor: Predictor
    networks: Sequence[Network]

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

    def _predict_into(self, folder: Path, rows: Sequence[Row], extras: Sequence[str], progress: Progress) -> list[Json]:
        identity = sha256(repr((self.manifest.model_dump_json(), extras)).encode()).hexdigest()
        results = []
        with open_resume_log(folder, identity, [*self.predictor.reads, *self.predictor.may_read], progress) as log:
            keys = [log.key(row) for row in rows]
            if done := sum(key in log.finished for key in keys):
                progress.say(f"Resuming: {done} of {len(rows)} cases are done.")
            for row, key in zip(rows, keys, strict=True):
                results.append(log.finished.get(key) or self._predict_row(row, folder, extras))
                if key not in log.finished and results[-1]["status"] == "ok":
                    log.add(key, results[-1])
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
        table = read_table(Path(cases), problems)
        problems.add(*table.missing(self.predictor.reads))
        problems.raise_any()
        return table.rows

    def _predict_row(self, row: Row, folder: Path | None, extras: Sequence[str]) -> Json:
        result = {"case": row.case, "status": "ok", "warning": ""}
        if empty := [column for column in self.predictor.reads if not row[column]]:
            return result | {"status": f"{row.place(empty[0])}: the cell is empty, and the model needs it."}
        try:
            stem = folder / file_stem(row.case) if folder else None
            inference = self.predictor.infer(row, self.networks)
            cells = self.predictor.to_cells(inference, stem, extras)
        except StorageError:
            raise
        except MemoryError:
            return result | {"status": f"{row.place()}: memory ran out. Free some, or use a larger machine."}
        except InputError as error:
            return result | {"status": " ".join(error.problems)}
        cells = {name: value.name if isinstance(value, Path) else value for name, value in cells.items()}
        stats = {column: image_stats(scan) for column, scan in inference.scans.items()}
        return result | cells | {"warning": " ".join([*self.warnings(stats), cells.get("warning", "")]).strip()}

    def warnings(self, stats: Mapping[str, ImageStats]) -> list[str]:
        """Give the reasons to distrust a result from these scans."""
        found = []
        for column, each in stats.items():
            found += [f"'{column}': {notice}." for notice in each.notices]
            ranges = self.manifest.ood_ranges.get(normalised_name(column), {})
            if reasons := ood_warnings(each, ranges, self.manifest.ood_margins):
                found.append(f"'{column}' is unlike the training scans: {'; '.join(reasons)}.")
        return found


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
    if model.manifest.runtime == "onnx":
        if device not in ("auto", "cpu") or precision == "bf16":
            raise InputError("An export runs on the CPU in fp32. Leave out --device and --precision.")
        from locum.model.onnx_runtime import load_graph

        return Model(model, predictor, [load_graph(file) for file in model.files])
    from locum.model.pytorch import load_network

    precision = "fp32" if precision == "auto" and not predictor.tolerates_bf16 else precision
    return Model(model, predictor, [load_network(model, file, device, precision) for file in model.files])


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
