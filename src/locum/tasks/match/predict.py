"""Registers pairs of photographs, and draws the warped picture, the checkerboard and the mosaic."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np

from locum.cohort.output import write_csv
from locum.cohort.patients import Case
from locum.cohort.table import Row
from locum.errors import InputError
from locum.images.writing import write_photograph
from locum.inference.sliding_window import Network
from locum.tasks.contract import DynamicAxis, Gallery, Inference, Json, Predictor
from locum.tasks.match.config import SIDE_MULTIPLE, MatchConfig, Preprocessing
from locum.tasks.match.metrics import Output
from locum.tasks.match.pairs import PHOTOGRAPHS, POINTS, Pair, category_of, read_pair
from locum.tasks.match.registration import Registration, register
from locum.tasks.match.retina import Retina, field_of_view, polygon_mask, resize
from locum.tasks.match.transform import Transform, apply_affine, translation, warp

GALLERY_SIDE, FEATHER_SIDE, CHECKERBOARD_SQUARES = 640, 256, 8


@dataclass(frozen=True, eq=False)
class RegisteredPair(Inference):
    pair: Pair
    registration: Registration


class MatchPredictor(Predictor):
    title = "Registering retinal photographs"
    reads, may_read, reference_column = PHOTOGRAPHS, (POINTS,), POINTS
    writes = ("warped", "transform", "inliers", "checkerboard", "mosaic")
    gallery = Gallery(
        "The squares alternate between the two photographs. Where the fit is right, vessels run unbroken.",
        lambda count: {count // 2: "Median", 0: "Worst"},
        every_arm=True,
    )

    def __init__(self, config: MatchConfig) -> None:
        self._config, side = config, config.tile_side or DynamicAxis(SIDE_MULTIPLE)
        self.input_shapes = [(1, 1, side, side)]

    def infer(self, row: Row, networks: Sequence[Network], reference_column: str | None = None) -> RegisteredPair:
        return self.infer_pair(row, read_pair(row, reference_column), networks)

    def infer_pair(self, row: Row, pair: Pair, networks: Sequence[Network]) -> RegisteredPair:
        """Register a pair. One that has a reference gets no retries, since scores are those of the first attempt."""
        fixed, moving = (Retina.of(pair.scans[name].array, self._config.preprocessing) for name in PHOTOGRAPHS)
        found = register(fixed, moving, networks, self._config, retry=pair.fixed_points is None)
        return RegisteredPair(row, pair.scans, pair, found)

    def to_cells(self, inference: RegisteredPair, stem: Path | None, extras: Collection[str]) -> Json:
        found, (fixed, moving) = inference.registration, (inference.scans[name].array for name in PHOTOGRAPHS)
        if not found.transform:
            raise InputError(f"{inference.row.place()}: not registered: {found.refusal}")
        warped = warp_photograph(moving, found.transform, fixed.shape)
        cells: Json = {"warped": warped, "transform": found.transform, "inliers": found.inliers}
        cells["checkerboard"] = checkerboard(fixed, warped)
        cells["mosaic"] = mosaic(fixed, moving, found.transform, self._config.preprocessing)
        if inference.pair.moving_points is not None:
            cells["mapped_points"] = found.transform.to_fixed(inference.pair.moving_points)
        if found.agreement < self._config.refusal.warning_agreement:
            cells["warning"] = f"Only {found.agreement:.0%} of the overlap's patches agree. Look at the checkerboard."
        return cells | _write_files(cells, stem) if stem else cells

    def assess(self, inference: RegisteredPair) -> Output:
        return Output.of(inference.registration, inference.pair)

    def to_case(self, inference: RegisteredPair, case: Case) -> Case:
        return replace(case, stratum=category_of(case.row))

    def illustrate(self, inference: RegisteredPair) -> np.ndarray:
        scans, transform = [inference.scans[name] for name in PHOTOGRAPHS], inference.registration.transform
        (fixed, after), (moving, before) = (resize(_rgb(scan.array), GALLERY_SIDE / max(scan.shape)) for scan in scans)
        identity = Transform.projective(np.eye(3), np.zeros(2))
        shown = transform.compose(np.linalg.inv(before), after) if transform else identity
        return checkerboard(fixed, warp_photograph(moving, shown, fixed.shape)) / 255


def _write_files(cells: Json, stem: Path) -> dict[str, Path]:
    """Write the cells that are files. The pictures that are only looked at are JPEG, which is ten times quicker."""
    formats = {"warped": "tif" if cells["warped"].dtype.kind == "f" else "png", "checkerboard": "jpg", "mosaic": "jpg"}
    paths = {name: Path(f"{stem}.{name}.{ending}") for name, ending in (formats | {"transform": "json"}).items()}
    for name in formats:
        write_photograph(paths[name], cells[name])
    cells["transform"].save(paths["transform"])
    if "mapped_points" in cells:
        paths["mapped_points"] = Path(f"{stem}.points.csv")
        write_csv(paths["mapped_points"], [{"x": x, "y": y} for x, y in cells["mapped_points"].tolist()], ["x", "y"])
    return paths


def warp_photograph(moving: np.ndarray, transform: Transform, shape: Sequence[int]) -> np.ndarray:
    """Warp a photograph at its own bit depth. One that shrinks is averaged first, so that thin vessels stay whole."""
    pixels = moving if moving.dtype in (np.uint8, np.uint16) else moving.astype(np.float32)
    scale = np.sqrt(abs(np.linalg.det(transform.jacobian(transform.centre[None])[0])))
    pixels, scaling = resize(pixels, scale) if scale < 0.75 else (pixels, np.eye(3))
    return warp(pixels, lambda points: apply_affine(transform.to_moving(points), scaling), shape, cv2.INTER_CUBIC)


def _rgb(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype != np.uint8:
        pixels = np.rint(255 * (pixels / max(float(pixels.max()), 1e-12)).clip(0)).astype(np.uint8)
    return pixels if pixels.ndim == 3 else np.dstack([pixels] * 3)


def checkerboard(fixed: np.ndarray, warped: np.ndarray) -> np.ndarray:
    """Draw alternate squares from two aligned photographs, in 8-bit RGB."""
    board = _rgb(fixed).copy()
    rows, columns = (np.arange(side) * CHECKERBOARD_SQUARES // max(board.shape) % 2 for side in board.shape[:2])
    return cv2.copyTo(_rgb(warped), (rows[:, None] != columns).view(np.uint8), board)


def mosaic(fixed: np.ndarray, moving: np.ndarray, transform: Transform, plan: Preprocessing) -> np.ndarray:
    """Blend two photographs at the fixed one's scale, on a canvas that reaches at most its size beyond each side."""
    fixed, moving = _rgb(fixed), _rgb(moving)
    size, vertices = np.array(fixed.shape[1::-1]), field_of_view(moving, plan)
    edge = np.vstack([vertices, (vertices + np.roll(vertices, 1, axis=0)) / 2])
    extent = np.nan_to_num(transform.to_fixed(edge)).clip(-size, 2 * size)
    origin = np.floor(extent.min(axis=0).clip(max=0))
    shape = (np.ceil(extent.max(axis=0).clip(size)) - origin).astype(int)[::-1].tolist()

    def layer(pixels: np.ndarray, to_canvas: Transform) -> tuple[np.ndarray, np.ndarray]:
        """Give the warped picture, and weights that fade towards its rim. Where both have faded, the lit one wins."""
        picture, scale = warp_photograph(pixels, to_canvas, shape), FEATHER_SIDE / max(pixels.shape)
        small = np.ceil(np.multiply(pixels.shape[:2], scale) + 2).astype(int).tolist()
        mask = polygon_mask(field_of_view(pixels, plan) * scale + 1, small)
        depth = (cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 3) - 1.5).clip(0)
        weights = warp(depth**2, lambda points: to_canvas.to_moving(points) * scale + 1, shape)
        return picture, weights + picture[..., 0] * np.float32(1e-3)

    below, below_weights = layer(fixed, Transform.projective(translation(*-origin), size / 2))
    above, above_weights = layer(moving, transform.compose(np.eye(3), translation(*-origin)))
    return cv2.blendLinear(below, above, below_weights, above_weights)
