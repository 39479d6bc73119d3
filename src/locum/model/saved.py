"""Loads a model folder, and predicts with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

from locum.cohort.output import file_stem, write_csv
from locum.cohort.table import Row, normalised_name, read_table, row_of_scans
from locum.errors import InputError, Problems, StorageError, quoted_list
from locum.images.stats import ImageStats, image_stats
from locum.model.familiarity import doubts
from locum.model.journal import journal_in
from locum.model.manifest import SHIPPED_RETINA, Location, Manifest, checking, find_model, network_file, read_manifest
from locum.progress import Progress
from locum.tasks import find_task
from locum.tasks.contract import Json, Network, Predictor


@dataclass(frozen=True)
class Model:
    manifest: Manifest
    predictor: Predictor
    networks: Sequence[Network]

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
        """Predicts a table, or one case given as {column: file}, and gives the rows of predictions.csv.

        With `out`, that file and any maps are written there. A case that fails has the reason as its `status`.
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
        with journal_in(folder, identity, [*self.predictor.reads, *self.predictor.may_read], progress) as journal:
            keys = [journal.key(row) for row in rows]
            if done := sum(key in journal.finished for key in keys):
                progress.say(f"Resuming: {done} of {len(rows)} cases are done.")
            for row, key in zip(rows, keys, strict=True):
                results.append(journal.finished.get(key) or self._predict_row(row, folder, extras))
                if key not in journal.finished and results[-1]["status"] == "ok":
                    journal.add(key, results[-1])
                progress.advance()
            columns = [
                "case",
                "status",
                "warning",
                *self.predictor.writes,
                *(name for each in results for name in each),
            ]
            write_csv(folder / "predictions.csv", results, list(dict.fromkeys(columns)))
        return results

    def _rows(self, cases: Location | Mapping[str, Location]) -> list[Row]:
        if isinstance(cases, Mapping):
            needed, optional = self.predictor.reads, self.predictor.may_read
            if set(map(normalised_name, cases)) - set(map(normalised_name, optional)) != set(
                map(normalised_name, needed)
            ):
                extras = f" (and {quoted_list(optional)}, if given)" if optional else ""
                raise InputError(
                    f"This model reads {quoted_list(needed)}{extras}, but was given {quoted_list(cases)}. Give those."
                )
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
            predicted = self.predictor.predict(row, self.networks, stem, extras)
        except StorageError:
            raise
        except MemoryError:
            return result | {"status": f"{row.place()}: memory ran out. Free some, or use a larger machine."}
        except InputError as error:
            return result | {"status": " ".join(error.problems)}
        cells = {name: value.name if isinstance(value, Path) else value for name, value in predicted.cells.items()}
        stats = {column: image_stats(scan) for column, scan in predicted.scans.items()}
        return result | cells | {"warning": " ".join([*self.warnings(stats), *predicted.warnings])}

    def warnings(self, stats: Mapping[str, ImageStats]) -> list[str]:
        """Why a result from these scans is to be distrusted."""
        found = []
        for column, each in stats.items():
            found += [f"'{column}': {notice}." for notice in each.notices]
            if reasons := doubts(each, self.manifest.familiar.get(normalised_name(column), {})):
                found.append(f"'{column}' is unlike the training scans: {'; '.join(reasons)}.")
        return found


def load_model(folder: Location, device: str = "auto", precision: str = "auto") -> Model:
    """Opens a model folder, or an export. It needs no network, and nothing in the folder is run as code."""
    folder = find_model(folder)
    manifest = read_manifest(folder)
    task = find_task(manifest.task)
    with checking(folder):
        predictor = task.predictor(manifest.description)
    if precision not in ("auto", "bf16", "fp32"):
        raise InputError(f"--precision {precision} is unknown. Choose auto, bf16 or fp32.")
    files = [network_file(folder, number, manifest.runtime) for number in range(manifest.networks)]
    if manifest.runtime == "onnx":
        if device not in ("auto", "cpu") or precision == "bf16":
            raise InputError("An export runs on the CPU in fp32. Leave out --device and --precision.")
        from locum.model.onnx_runtime import load_graph

        return Model(manifest, predictor, [load_graph(file) for file in files])
    from locum.model.pytorch import load_network

    precision = "fp32" if precision == "auto" and not predictor.tolerates_bf16 else precision
    return Model(manifest, predictor, [load_network(task, manifest.description, f, device, precision) for f in files])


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
    """Registers two retinal photographs, and gives the row of predictions.csv. Its `status` says if they were refused.

    With no `out`, the row holds the pictures and the transform themselves.
    """
    files = {"fixed": fixed, "moving": moving} | ({"points": points} if points else {})
    return load_matcher(model, device).predict(files, out)[0]
