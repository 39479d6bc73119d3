"""Converts model.json of format 1 to format 2, in memory. The stored folder is never changed."""

import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from locum.errors import InputError
from locum.tasks.contract import Json

CONSTANTS: Json = tomllib.loads(Path(__file__).with_name("format_1.toml").read_text(encoding="utf-8"))


def from_format_1(content: Json, files: Sequence[Path]) -> Json:
    """Write in the numbers that were constants in the code. Another package's task keeps its config as it is."""
    old, convert = content["description"], CONVERTERS.get(content["task"])
    config = convert(old, content["arm"], files) if convert else old
    has_network = config.get("network", True) if convert else True  # Format 1 stored a dummy for an arm with none.
    changed = {"description": config, "ood_margins": CONSTANTS["ood_margins"]}
    return content | changed | {"format": 2, "networks": content["networks"] if has_network else 0}


def _preprocessing(inputs: Sequence[Json], grid: Json, sector: bool, registers: bool = False) -> Json:
    by_column = {}
    for each in inputs:
        usual = {"volume": "mr", "clip": "us", "photograph": "photo"}[each["kind"]]
        is_ct = each["normalisation"] == "ct"
        own = {"modality": "ct" if is_ct else usual, "accepts": ["ct"] * is_ct, "tissue_value": None, "clahe": False}
        own |= each
        column = own.pop("column")
        by_column[column] = CONSTANTS["input"] | own
    sections = {"sector": sector, "registration": registers}
    switched = {name: CONSTANTS[name] | {"enabled": on} for name, on in sections.items()}
    return {"inputs": by_column, "grid": grid} | switched


def _fixed_shape(old: Json) -> Json:
    inputs = [each | {"normalisation": "zscore", "clahe": old["clahe"]} for each in old["inputs"]]
    grid = {"box": old["crop"]["box"], "roi_margin": 1.2, "shape": old["shape"], "min_pixel": old["finest"]}
    return _preprocessing(inputs, grid, old["crop"].get("sector", False))


def _fixed_spacing(old: Json) -> Json:
    inputs = [
        {"column": each["column"], "kind": old["kind"], "channels": each["channels"]}
        | {"normalisation": "ct" if each["is_ct"] else "median_tissue"}
        for each in old["inputs"]
    ]
    grid = {name: old[name] for name in ("plane", "spacing", "side", "slices")} | {"slice_tolerance": 2.0}
    return _preprocessing(inputs, grid, old["sector"], old["registers"])


def _feature_extractor(old: Json) -> Json:
    network = {name: old[name] for name in ("encoder", "width", "depth")} | {"architecture": old["network"]}
    is_slices, motion = old["network"] == "slices", old["kind"] == "clip" and old["shape"][0] > 1
    network["width"] = old["width"] or {"slices": None, "vit": 768, "video": 64}[old["network"]]
    network["dropped_stages"] = sum(max(old["shape"][1:]) < 7 * stride for stride in (32, 16))
    network |= {"motion": motion, "rotation_tta": is_slices and old.get("turned", False)}
    network |= {"pooling": "centre" if is_slices else "mean", "projection": old.get("projected")}
    network |= {"slab": 1, "top_hat": None, "top_hat_gain": 1.0, "peaks": False, "peaks_by_place": False}
    network |= {"peak_sharpness": 1.0, "peak_gains": (0.0, 0.0), "peak_epsilon": 1.0, "attenuations": ()}
    return network | CONSTANTS["pooling"]


def _classify(old: Json, arm: str, files: Sequence[Path]) -> Json:
    crop = old["preparation"]["crop"]
    config = {"label": old["label"], "classes": old["classes"], "roi": crop["roi"], "centre": crop["centre"]}
    config |= {"preprocessing": _fixed_shape(old["preparation"]), "network": _feature_extractor(old["architecture"])}
    point = old["decision"] | {"priors": None, "part_weights": (1.0, 1.0)}
    return config | {"saliency": CONSTANTS["saliency"], "balanced": True, "operating_point": point}


def _pretrain(old: Json, arm: str, files: Sequence[Path]) -> Json:
    config = {"preprocessing": _fixed_shape(old["preparation"]), "network": _feature_extractor(old["architecture"])}
    return config | {"masking": {"share": 0.5, "decoder_depth": 2}, "spacing": None, "operating_point": None}


def _segment(old: Json, arm: str, files: Sequence[Path]) -> Json:
    plan = old["architecture"]
    network = {"architecture": plan["network"], "encoder": plan["encoder"], "upscale": plan.get("enlargement", 1)}
    network["width"] = plan["width"] or (None if plan["network"] == "light" else 32)
    dimensions = "3d" if plan["volumetric"] else "slices" if plan["context"] else "2d"
    return {
        "mask": old["mask"],
        "labels": _labels(old["labels"]),
        "optional": old["optional"],
        "preprocessing": _fixed_spacing(old["preparation"]),
        "patch": {"dimensions": dimensions, "context": plan["context"], "size": plan["patch"]},
        "network": network | CONSTANTS["unet"],
        "sliding_window": CONSTANTS["sliding_window"] | {"flip_tta": [_was_flipped(file, plan) for file in files]},
        "postprocessing": CONSTANTS["postprocessing"] | {"confident_share": None, "max_false_alarms": None},
        "operating_point": {"relative": False, "detection_peak": 0, "detection_size": 0.0} | old["decision"],
    }


def _labels(old: Json) -> Json:
    """Make a structure of each label value. A model with one label read both 1 and 255 as it."""
    values, structures = old["values"], []
    for value in values:
        own = [1, 255] if values in ([1], [255]) else [value]
        label = {"name": str(value), "values": own, "spellings": [str(value), f"label {value}"], "patterns": []}
        structures.append({"name": str(value), "labels": [label]})
    labels = {"structures": structures, "classes": [[index] for index in range(len(values))], "values": values}
    return labels | {"background": [], "ignore": None, "missing": None, "drawn_plane": old.get("drawn_plane")}


def _was_flipped(file: Path, plan: Json) -> bool:
    """Read whether a segmenter was trained on flipped patches. That was a tensor, and its export's second output."""
    if file.suffix == ".onnx":
        from locum.model.onnx_runtime import load_graph

        shape = 1, sum(plan["channels"]), plan["patch"][0] + 2 * plan["context"], 32, 32
        return bool(load_graph(file)(np.zeros(shape, np.float32))[1])
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, "np") as stored:
            return bool(stored.get_tensor("mirrors"))
    except (SafetensorError, OSError) as error:
        raise InputError(f"{file} is damaged or from another model. Copy the model folder again.") from error


def _anomaly(old: Json, arm: str, files: Sequence[Path]) -> Json:
    plan, method, then = old["architecture"], old["method"], CONSTANTS["anomaly"]
    is_light = plan["network"] == "light"
    network = {name: plan[name] for name in ("encoder", "context", "dropout")} | {"architecture": plan["network"]}
    network |= {"width": plan["width"] or (None if is_light else 64), "predicts_error": is_light}
    postprocessing = {name: method[name] for name in ("lesions", "saturation", "gate", "opening")}
    postprocessing["central_share"] = 0.8 if method["central"] else 1.0
    postprocessing["smoothing"] = (0.7, 1.0, 1.0) if method["smooths"] else (0.0, 0.0, 0.0)
    thresholding = {"false_positives": old["false_positives"], "uses_lesions": arm != "healthy_threshold"}
    return {name: old[name] for name in ("mask", "healthy", "roi")} | {
        "preprocessing": _fixed_spacing(old["preparation"]),
        "region": then["region"] | {"scaling": "median" if old["scaling"] == "tissue" else "zscore"},
        "network": None if plan["network"] == "uniform" else then["network"] | network,
        "synthesis": {"samples": method["samples"], "seed": 0, "injection": method["injects"]},
        "postprocessing": then["postprocessing"] | postprocessing,
        "thresholding": then["thresholding"] | thresholding,
        "operating_point": old["decision"],
    }


def _match(old: Json, arm: str, files: Sequence[Path]) -> Json:
    plan, method, then = old["architecture"], old["method"], CONSTANTS["match"]
    clahe = {"flattened": False, "equalised": True}[method["enhancement"]]
    is_paper = {"refined": False, "paper": True}[method["geometry"]]
    config = {
        "preprocessing": then["preprocessing"] | {"side": method["side"], "clahe": clahe},
        "fitting": then["fitting"] | dict.fromkeys(["lmeds", "rematch", "homography_only"], is_paper),
        "refinement": then["refinement"],
        "operating_point": None,
    }
    refusal = then["refusal"] | {"max_homography_error": None}
    if plan["network"] == "rootsift":
        refusal |= {"retry_scales": [], "retry_rotations": []}
        detection = then["rootsift"] | {"ratio": method["ratio"]}
        return config | {"network": None, "detection": detection, "refusal": refusal}
    own = {"cnn": "kernels", "transformer": "dropout"}[plan["network"]]
    network = {name: plan[name] for name in ("light", "width", own)} | {"descriptor_size": plan["descriptor"]}
    network |= then["cnn"] if plan["network"] == "cnn" else {}
    detection = then["detection"] | {name: method[name] for name in ("radius", "threshold", "ratio")}
    return config | {"network": then["network"] | network, "detection": detection, "refusal": refusal}


def _manual_example(old: Json, arm: str, files: Sequence[Path]) -> Json:
    """Convert a model of the manual's regression task, whose grid was a constant of that file."""
    if old.keys() != {"column", "label"}:
        return old
    inputs = [{"column": old["column"], "kind": "volume", "channels": 1, "normalisation": "zscore"}]
    grid = {"box": None, "roi_margin": 1.2, "shape": (8, 32, 32), "min_pixel": 0.0}
    return {"label": old["label"], "preprocessing": _preprocessing(inputs, grid, sector=False), "operating_point": None}


CONVERTERS: dict[str, Callable[[Json, str, Sequence[Path]], Json]] = {
    "classify": _classify,
    "pretrain": _pretrain,
    "segment": _segment,
    "anomaly": _anomaly,
    "match": _match,
    "regression": _manual_example,
}
