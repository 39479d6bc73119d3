"""The `locum compare` command: score other tools' predictions as further arms of a finished run."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from locum import __version__
from locum.cohort.output import create_folder, read_versioned, require_unused, write_csv, write_json
from locum.errors import InputError, Problems
from locum.evidence.estimates import Outcomes
from locum.evidence.verdict import Verdict, describe_difference, describe_margin, direction, is_within
from locum.model.manifest import Location, open_model
from locum.progress import Progress
from locum.report.pages import RUN_FORMAT, write_report
from locum.study.comparisons import compare_pairs, require_usable_margin
from locum.study.figures import describe_scores
from locum.study.out_of_fold import read_results
from locum.tasks.contract import ExternalPredictions, Json

NOTICE = (
    "Locum cannot check how the other predictions were made. The comparison is fair only if each came from a model that"
    " never saw its patient."
)


def compare(
    run: Location,
    predictions: Mapping[str, Location],
    out: Location,
    *,
    margin: float | None = None,
    labels: str | Mapping[int, str] | None = None,
    table: Location | None = None,
    progress: Progress | None = None,
) -> Json:
    """Score other tools' predictions on a run's cases and folds. Write metrics.json, report.html and results.csv.

    Args:
        run: The folder of a finished study of segment or classify.
        predictions: Each tool's name, with its folder of masks or its table of scores.
        out: A new folder for the results.
        margin: The loss that would be acceptable. By default it is the run's.
        labels: The names of the values in the other tools' masks, if they are not as in the run's.
        table: The run's table of cases, if it has moved.

    Returns:
        The content of metrics.json.
    """
    run, out, problems = Path(run), Path(out), Problems()
    require_unused(out)
    stored, model = read_results(run), open_model(run / "model")
    before = read_versioned(run / "metrics.json", RUN_FORMAT, "Name the folder of a finished run.")
    scorer, margin = model.task.scorer(model.config, []), before["margin"] if margin is None else margin
    require_usable_margin(scorer, margin)
    if not predictions or any(not name.strip() or " - " in name or name in before["arms"] for name in predictions):
        raise InputError("Give each tool a name that no arm of the run has, as in --predictions nnunet=FOLDER.")
    assert model.task.score_external
    ours = [arm for arm in dict.fromkeys([model.manifest.arm, "student", "baseline"]) if arm in stored.arms]
    ours, outcomes = ours or list(stored.arms)[:1], dict(stored.arms)
    options, main = {"labels": labels} if labels else {}, stored.arms[ours[0]]
    for name, path in predictions.items():
        with problems.collecting():
            given = ExternalPredictions(Path(path), options, Path(table or stored.table), stored.cases, main)
            outcomes[name] = replace(
                main, repeats=model.task.score_external(model.config, given, progress or Progress())
            )
    problems.raise_any()

    pairs = {f"{name} - {arm}": (outcomes[name], outcomes[arm]) for name in predictions for arm in ours}
    comparisons = compare_pairs(pairs, scorer, pairs if len(pairs) == 1 else (), margin)
    findings = before | describe_scores(model.manifest.task, before["title"], scorer, outcomes)
    external = {"description": "Another tool's predictions.", "cases": len(stored.cases), "steps": []}
    findings |= {
        "notice": f"{NOTICE} {before['notice']}".strip(),
        "verdict": asdict(_verdict(findings, comparisons, list(predictions), ours[0], margin)),
        "comparisons": comparisons,
        "margin": margin,
        **dict.fromkeys(["model", "plan", "lead_recovered"]),
        "arm_details": {arm: before["arm_details"].get(arm, external) for arm in outcomes},
        "subgroups": {},
        "methods": f"{before['methods']} Locum {__version__} scored the other tools' predictions on the same cases and"
        " folds. Holm's method adjusted for all the comparisons with them.",
    }
    create_folder(out)
    rows = _rows(stored.cases, {name: outcomes[name] for name in predictions})
    write_csv(out / "results.csv", rows, list(rows[0]))
    write_json(out / "metrics.json", findings, public=True)
    write_report(out)
    return findings


def _verdict(findings: Json, comparisons: Json, tools: Sequence[str], arm: str, margin: float | None) -> Verdict:
    metric, headlines, sentences = findings["main_metric"], [], []
    for tool in tools:
        difference = comparisons[f"{tool} - {arm}"][metric]
        if direction(difference):
            headlines.append(f"{tool} did {'better' if direction(difference) > 0 else 'worse'} than the {arm}")
        elif is_within(difference, margin):
            headlines.append(f"{tool} is no worse than the {arm}, within {margin:g}")
        else:
            headlines.append(f"No difference shown between {tool} and the {arm}")
        sentences.append(
            f"The {findings['metric_names'][metric]} of {tool} differs from the {arm}'s by"
            f" {describe_difference(difference)}.{describe_margin(difference, margin)}"
        )
    return Verdict("not tested", ". ".join(headlines), " ".join(sentences))


def _rows(cases: Sequence[str], outcomes: Mapping[str, Outcomes]) -> list[Json]:
    return [
        {"case": case, "arm": arm, "fold": scored.folds[0][index].item()}
        | {name: values[index].item() for name, values in scored.repeats[0].items()}
        for arm, scored in outcomes.items()
        for index, case in enumerate(cases)
    ]
