"""Registers pairs with a saved network."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from locum.cohort.output import write_csv
from locum.cohort.patients import Case
from locum.cohort.table import Row
from locum.errors import InputError, error_location
from locum.images.signature import signatures
from locum.images.writing import write_photograph
from locum.tasks.contract import DynamicAxis, Json, Network, Prediction, Predictor
from locum.tasks.match import pictures
from locum.tasks.match.description import Description
from locum.tasks.match.features import Finder, finder, tile_side
from locum.tasks.match.pairs import PHOTOGRAPHS, POINTS, Pair, read_pair
from locum.tasks.match.points import read_points
from locum.tasks.match.preparation import Retina, read_photographs
from locum.tasks.match.registration import Registration, register, register_at_any_angle
from locum.tasks.match.scoring import MatchScorer, Output
from locum.tasks.match.settings import SIDE_MULTIPLE

TITLE = "Registering retinal photographs"
FIRM_AGREEMENT = 0.3  # Of the overlap's patches.


def register_photographs(
    fixed: np.ndarray, moving: np.ndarray, find: Finder, described: Description, *, retries: bool
) -> Registration:
    retinas = [Retina.of(pixels, described.method.side) for pixels in (fixed, moving)]
    needs_retries = retries and described.architecture.network != "rootsift"  # SIFT ignores turns and zooms itself.
    return (register_at_any_angle if needs_retries else register)(retinas[0], retinas[1], find, described.method)


def assess_pair(pair: Pair, find: Finder, described: Description) -> Output:
    fixed, moving = (pair.scans[name].array for name in PHOTOGRAPHS)
    return Output.of(register_photographs(fixed, moving, find, described, retries=False), pair)


class MatchPredictor(Predictor):
    title, answers = TITLE, POINTS
    reads, may_read = PHOTOGRAPHS, (POINTS,)
    writes = ("warped", "transform", "inliers", "checkerboard", "mosaic")
    scorer: MatchScorer

    def __init__(self, description: Json) -> None:
        self._described = Description.model_validate(description)
        self.scorer, self.decision = MatchScorer(), {}
        side = tile_side(self._described) or DynamicAxis(SIDE_MULTIPLE)
        self.input_shapes = [(1, 1, side, side)]

    def predict(self, row: Row, networks: Sequence[Network], stem: Path | None, extras: Collection[str]) -> Prediction:
        scans = read_photographs(row, PHOTOGRAPHS)
        fixed, moving = (scans[name].array for name in PHOTOGRAPHS)
        with error_location(row.place(POINTS)):
            points = read_points(row.path(POINTS), "moving_", moving.shape) if row[POINTS] else None
        found = register_photographs(fixed, moving, finder(networks[0], self._described), self._described, retries=True)
        if not (found.transform and found.support):
            raise InputError(f"{row.place()}: not registered: {found.refusal}")

        warped = pictures.warped(moving, found.transform, fixed.shape)
        cells: Json = {
            "warped": warped,
            "transform": found.transform,
            "inliers": found.inliers,
            "checkerboard": pictures.checkerboard(fixed, warped),
            "mosaic": pictures.mosaic(fixed, moving, found.transform),
        }
        if points is not None:
            cells["mapped_points"] = found.transform.to_fixed(points)
        agreement = found.support.agreeing / found.support.patches
        doubt = f"Only {agreement:.0%} of the overlap's patches agree. Look at the checkerboard."
        files = _written(cells, stem) if stem else {}
        return Prediction(cells | files, scans, [doubt] * (agreement < FIRM_AGREEMENT))

    def assess(self, row: Row, answers: str, networks: Sequence[Network]) -> tuple[Case, Any]:
        pair = read_pair(row, answers)
        case = Case(row, signatures(pair.scans), self.scorer.stratum(row))
        return case, assess_pair(pair, finder(networks[0], self._described), self._described)


def _written(cells: Json, stem: Path) -> dict[str, Path]:
    """The two pictures that are only to be looked at are JPEG, which is ten times quicker."""
    endings = {
        "warped": "warped.tif" if cells["warped"].dtype.kind == "f" else "warped.png",
        "checkerboard": "checkerboard.jpg",
        "mosaic": "mosaic.jpg",
        "transform": "transform.json",
        "mapped_points": "points.csv",
    }
    paths = {name: stem.with_name(f"{stem.name}.{ending}") for name, ending in endings.items() if name in cells}
    for name in ("warped", "checkerboard", "mosaic"):
        write_photograph(paths[name], cells[name])
    cells["transform"].save(paths["transform"])
    if "mapped_points" in cells:
        write_csv(paths["mapped_points"], [{"x": x, "y": y} for x, y in cells["mapped_points"].tolist()], ["x", "y"])
    return paths
