"""Synthetic retinas for the demo: branching vessels that grow from a disc."""

from pathlib import Path

import cv2
import numpy as np

from locum.cohort.output import create_folder, write_csv
from locum.images.writing import write_photograph
from locum.tasks.contract import Json
from locum.tasks.match.pairs import PHOTOGRAPHS, SYNTHETIC, synthetic_pair

SIDE, TRUNKS = 336, 9
STEP, FORK_PROBABILITY = 6, 0.17  # A vessel grows by this many pixels at a time, and may fork each time.


def retina(random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Make one retina's photograph, its vessel mask, and the points where its vessels fork."""
    middle = np.full(2, SIDE / 2)
    disc = middle + random.uniform(-0.2, 0.2, 2) * SIDE
    shade, forks = np.zeros((SIDE, SIDE), np.uint8), []
    tips = [(disc, angle + random.normal(0, 0.2), 2.9) for angle in np.arange(TRUNKS) * 2 * np.pi / TRUNKS]
    while tips:
        start, angle, width = tips.pop()
        end = start + STEP * np.array([np.cos(angle), np.sin(angle)])
        if width < 0.9 or np.linalg.norm(end - middle) > 0.47 * SIDE:
            continue
        ends = np.rint(16 * np.array([start, end])).astype(int).tolist()
        cv2.line(shade, ends[0], ends[1], int(120 + 45 * width), round(0.8 * width), cv2.LINE_AA, 4)
        tips.append((end, angle + random.normal(0, 0.22), 0.985 * width))
        if width > 1.5 and random.random() < FORK_PROBABILITY:
            forks.append(end)
            tips.append((end, angle + random.choice([-1, 1]) * random.uniform(0.6, 1.3), 0.62 * width))

    def distance(centre: np.ndarray) -> np.ndarray:
        return np.linalg.norm(np.indices((SIDE, SIDE)).T - centre, axis=2) / SIDE

    texture = cv2.GaussianBlur(random.normal(size=shade.shape), (0, 0), 3)
    light = (1 - distance(middle) ** 2 + 0.6 * np.exp(-((distance(disc) / 0.06) ** 2)) + 0.2 * texture)[..., None]
    vessels = cv2.GaussianBlur(shade / 255, (0, 0), 0.7)[..., None]
    colour = (170, 90, 40) * light * (1 - vessels * (0.15, 0.4, 0.2)) + random.normal(0, 1, (SIDE, SIDE, 3))
    return _bytes(colour * (distance(middle) < 0.48)[..., None]), 255 * (shade > 60).astype(np.uint8), np.array(forks)


def _bytes(pixels: np.ndarray) -> np.ndarray:
    return np.rint(pixels.clip(0, 255)).astype(np.uint8)


def _write_points(path: Path, points: np.ndarray, columns: list[str]) -> None:
    write_csv(path, [dict(zip(columns, point, strict=True)) for point in points.round(2).tolist()], columns)


def write_cases(table: Path, count: int, random: np.random.Generator) -> None:
    """Write a table of photographs. As in a real cohort, some have keypoints, some a vessel mask, and some neither."""
    create_folder(table.parent / "eyes")
    rows = []
    for number in range(count):
        (pixels, vessels, forks), name = retina(random), f"eye{number:03}"
        row = {"case": name, "patient": name, "image": f"eyes/{name}.png"}
        write_photograph(table.parent / row["image"], pixels)
        if number % 5 < 2:
            row["keypoints"] = f"eyes/{name}.csv"
            _write_points(table.parent / row["keypoints"], forks, ["x", "y"])
        elif number % 5 < 4:
            row["vessels"] = f"eyes/{name}.vessels.png"
            write_photograph(table.parent / row["vessels"], vessels)
        rows.append(row)
    write_csv(table, rows, ["case", "patient", "image", "keypoints", "vessels"])


def write_pairs(table: Path, count: int, random: np.random.Generator, prefix: str = "pair") -> None:
    """Write a table of synthetic pairs with their control points, in each category in turn."""
    create_folder(table.parent / "pairs")
    rows = []
    for number in range(count):
        name, category = f"{prefix}{number:03}", list(SYNTHETIC)[number % len(SYNTHETIC)]
        pair = synthetic_pair(retina(random)[0], category, random)
        assert pair.fixed_points is not None and pair.moving_points is not None
        files = {each: f"pairs/{name}.{each}.png" for each in PHOTOGRAPHS} | {"points": f"pairs/{name}.csv"}
        for each in PHOTOGRAPHS:
            write_photograph(table.parent / files[each], _bytes(pair.scans[each].array))
        points = np.hstack([pair.fixed_points, pair.moving_points])
        _write_points(table.parent / files["points"], points, ["fixed_x", "fixed_y", "moving_x", "moving_y"])
        rows.append({"case": name, "patient": name, "category": category, "scale": round(pair.scale, 3)} | files)
    write_csv(table, rows, list(rows[0]))


def write_demo(folder: Path) -> tuple[Json, Path]:
    random = np.random.default_rng(0)
    write_cases(folder / "cases.csv", 20, random)
    write_pairs(folder / "pairs.csv", 12, random)
    write_pairs(folder / "new-cases.csv", 3, random, prefix="new")
    settings = {
        "table": folder / "cases.csv",
        "inputs": "image",
        "keypoints": "keypoints",
        "vessels": "vessels",
        "pairs": folder / "pairs.csv",
        # Small pictures and narrow networks are quick.
        "side": 320,
        "patch": 128,
        "width": 12,
        "teacher_width": 8,
        "steps": 60,
    }
    return settings, folder / "new-cases.csv"
