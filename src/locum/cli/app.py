"""The `locum` command. Each subcommand imports what it needs, so that help comes at once."""

import io
import shlex
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from locum import __version__
from locum.cli.console import print_run, print_sections, show_progress
from locum.cli.help import App
from locum.errors import InputError
from locum.report.summary import summary

MAX_PROBLEMS_SHOWN = 100

app = App(
    help=f"Locum {__version__} trains a model that needs only the scans a clinic has, and tests whether its teacher"
    " helped. For research only. Start with: locum demo"
)
train = App(help="Train a model, and test whether its teacher helped.")
app.add_typer(train, name="train")

ModelFolder = Annotated[Path, typer.Argument(metavar="MODEL", help="A model folder, such as RUN/model.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the results.")]
Device = Annotated[str, typer.Option(metavar="NAME", help="The device: auto, cpu, cuda, cuda:N or mps.")]
Precision = Annotated[str, typer.Option(metavar="bf16|fp32", help="With auto, segment uses bf16 if it is fast.")]


@app.command()
def demo(
    task: Annotated[str, typer.Argument(help="The task to show: segment, classify, anomaly or match.")] = "segment",
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A new folder for the demo. Default: locum-demo.")
    ] = None,
) -> None:
    """Run a whole study on synthetic phantoms, offline."""
    with show_progress() as progress:
        from locum.study.demo import run_demo

        run, new_cases = run_demo(task, out, progress)
    print_run(run, new_cases, run.folder.parent / "predictions")


@app.command()
def scan(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A DICOM export, in any layout.")],
    out: Annotated[Path, typer.Option(metavar="TABLE", help="A new CSV file.")] = Path("cases.csv"),
    description: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="Keep series whose description has this. * is a wildcard.")
    ] = None,
    sequence: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN=TEXT", help="Put series whose description has TEXT in COLUMN.")
    ] = None,
    body_part: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Keep this body part.")] = None,
    min_age: Annotated[float | None, typer.Option(metavar="YEARS", help="Keep patients from this age.")] = None,
    max_age: Annotated[float | None, typer.Option(metavar="YEARS", help="Keep patients up to this age.")] = None,
) -> None:
    """Draft a table of cases from a DICOM export."""
    sequences = dict(each.split("=", 1) for each in sequence or [] if "=" in each)
    if len(sequences) != len(sequence or []):
        raise InputError("Give --sequence COLUMN=TEXT once for each column, as in --sequence 't2=t2*sag'.")
    with show_progress() as progress:
        from locum.cohort.drafting import Filter, draft_table

        wanted = Filter(description or [], body_part or [], min_age, max_age, sequences)
        draft = draft_table(folder, out, wanted, progress)
    print_sections(
        {
            "Columns": [f"{name}: {count} of {len(draft.rows)} studies" for name, count in draft.columns.most_common()],
            "Left out": [f"{count} scan(s): {reason}" for reason, count in draft.left_out.items()],
        }
    )
    print(f"Table: {out}\nNext:  add your labels or masks, then: locum check {shlex.quote(str(out))}")
    if draft.damaged:
        raise InputError(*draft.damaged)


@app.command()
def check(
    table: Annotated[Path, typer.Argument(metavar="TABLE", help="The cases.")],
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Count these labels, and look for confounds.")
    ] = None,
    mask: Annotated[str, typer.Option(metavar="COLUMNS", help="Columns of masks, if not named mask or roi.")] = "",
) -> None:
    """Read every scan in a table, and report what is there and every problem."""
    with show_progress() as progress:
        from locum.study.checking import MISPLACED, NOTICES, check_table
        from locum.tasks.settings import split_commas

        checked = check_table(table, label, split_commas(mask), progress)
    print_sections(checked.sections)
    if checked.problems:
        raise InputError(*checked.problems)
    doubts = {MISPLACED: "the rows whose scans may be in the wrong column", NOTICES: "the notices"}
    found = " and ".join(text for section, text in doubts.items() if section in checked.sections)
    print(f"Nothing would stop a study, but look at {found}." if found else "No problem was found.")


@app.command()
def predict(
    model: ModelFolder,
    out: Out,
    table: Annotated[Path | None, typer.Argument(metavar="TABLE", help="The cases. It needs no labels.")] = None,
    image: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN=FILE", help="Predict one case, with no table. Repeat for each column."),
    ] = None,
    saliency: Annotated[bool, typer.Option("--saliency", help="Also write an occlusion saliency map.")] = False,
    synthetic: Annotated[bool, typer.Option("--synthetic", help="Also write the synthetic healthy image.")] = False,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Predict new cases with a saved model."""
    scans = dict(each.split("=", 1) for each in image or [] if "=" in each)
    if bool(table) == bool(image) or len(scans) != len(image or []):
        raise InputError("Give either a table, or --image COLUMN=FILE once for each column that the model reads.")
    with show_progress() as progress:
        from locum.model.saved import load_model

        results = load_model(model, device, precision).predict(
            table or scans, out, saliency=saliency, synthetic=synthetic, progress=progress
        )
    _conclude(results, "Predicted", "cases", out)


@app.command()
def register(
    out: Out,
    fixed: Annotated[Path | None, typer.Argument(metavar="FIXED", help="The photograph that stays as it is.")] = None,
    moving: Annotated[Path | None, typer.Argument(metavar="MOVING", help="The photograph to warp onto it.")] = None,
    points: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A table of moving_x and moving_y to map.")
    ] = None,
    pairs: Annotated[Path | None, typer.Option(metavar="TABLE", help="A table of case, fixed and moving.")] = None,
    model: Annotated[Path | None, typer.Option(metavar="FOLDER", help="A match model of your own.")] = None,
    device: Device = "auto",
) -> None:
    """Align two photographs of a retina. It needs no training."""
    files = {name: path for name, path in (("fixed", fixed), ("moving", moving), ("points", points)) if path}
    if (pairs and files) or not (pairs or moving):
        raise InputError("Give either FIXED and MOVING, with any --points, or --pairs TABLE.")
    with show_progress() as progress:
        from locum.model.manifest import SHIPPED_RETINA
        from locum.model.saved import load_matcher

        results = load_matcher(model or SHIPPED_RETINA, device).predict(pairs or files, out, progress=progress)
    _conclude(results, "Registered", "pairs", out)


def _conclude(results: list[dict[str, Any]], verb: str, things: str, out: Path) -> None:
    failures = [result["status"] for result in results if result["status"] != "ok"]
    print(f"{verb} {len(results) - len(failures)} of {len(results)} {things}: {out / 'predictions.csv'}")
    if warned := [result for result in results if result["warning"]]:
        print(f"{len(warned)} of them have a warning. The first is {warned[0]['case']}: {warned[0]['warning']}")
    if failures:
        raise InputError(*failures)


@app.command()
def evaluate(
    model: ModelFolder,
    table: Annotated[Path, typer.Argument(metavar="TABLE", help="Labelled cases that the model has not seen.")],
    out: Out,
    label: Annotated[
        str | None,
        typer.Option("--label", "--mask", metavar="COLUMN", help="The labels or masks, if not named as in training."),
    ] = None,
    subgroups: Annotated[str, typer.Option(metavar="COLUMNS", help="Break the results down by these columns.")] = "",
    allow_seen: Annotated[bool, typer.Option("--allow-seen", help="Score scans that it was trained on, too.")] = False,
    labels: Annotated[str, typer.Option(metavar="VALUE=NAME,...", help="Names for these masks' values.")] = "",
    structures: Annotated[str, typer.Option(metavar="NAME=A+B,...", help="Further spellings of structures.")] = "",
    missing_structures: Annotated[
        str, typer.Option(metavar="absent|undrawn", help="What it means that a mask lacks a structure.")
    ] = "",
    ignore_label: Annotated[int | None, typer.Option(metavar="VALUE", help="The value of unlabelled voxels.")] = None,
    device: Device = "auto",
    precision: Precision = "auto",
) -> None:
    """Score a saved model on an external table."""
    with show_progress() as progress:
        from locum.study import evaluation

        options: dict[str, Any] = {"label": label, "subgroups": subgroups, "device": device, "precision": precision}
        options |= {"labels": labels, "structures": structures, "missing_structures": missing_structures}
        options |= {"ignore_label": ignore_label}
        findings = evaluation.evaluate(model, table, out, allow_seen=allow_seen, progress=progress, **options)
    print(f"\n{summary(findings)}\n\nReport: {out / 'report.html'}")


@app.command(context_settings={"allow_extra_args": True})
def compare(
    context: typer.Context,
    run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a finished study.")],
    predictions: Annotated[
        list[str],
        typer.Option(metavar="NAME=PATH", help="A tool's folder of masks, or table of scores. Give any number."),
    ],
    out: Out,
    margin: Annotated[float | None, typer.Option(metavar="X", help="The loss that would be acceptable.")] = None,
    labels: Annotated[str, typer.Option(metavar="VALUE=NAME,...", help="Names for these masks' values.")] = "",
    table: Annotated[Path | None, typer.Option("--table", metavar="TABLE", help="The run's, if it has moved.")] = None,
) -> None:
    """Score other tools' predictions as further arms of a run."""
    given = [*predictions, *context.args]
    tools = dict(each.split("=", 1) for each in given if "=" in each)
    if len(tools) != len(given):
        raise InputError("Give --predictions NAME=PATH, with a name of its own for each tool.")
    with show_progress() as progress:
        from locum.study import external

        findings = external.compare(run, tools, out, margin=margin, labels=labels, table=table, progress=progress)
    print(f"\n{summary(findings)}\n\nReport: {out / 'report.html'}")


@app.command()
def export(
    model: Annotated[Path, typer.Argument(metavar="MODEL", help="A model folder, or a run's folder.")],
    out: Out,
    arm: Annotated[str | None, typer.Option(metavar="NAME", help="Another arm of the run, such as teacher.")] = None,
    pytorch: Annotated[bool, typer.Option("--pytorch", help="Write an ordinary model folder, and not ONNX.")] = False,
) -> None:
    """Write a model as ONNX, to predict on a computer without PyTorch, or save any arm of a run."""
    with show_progress() as progress:
        from locum.study import arm_models

        arm_models.export(model, out, arm=arm, pytorch=pytorch, progress=progress)
    if pytorch:
        print(f"Model: {out}")
        return
    print(f"Export: {out}\nNext:   on the other computer, pip install -r {shlex.quote(str(out / 'requirements.txt'))}")
    print("        and install Locum itself with pip's --no-deps. Use the export wherever a model folder goes.")


@app.command()
def report(run: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a run or an evaluation.")]) -> None:
    """Write report.html, and its figures and tables, again from metrics.json."""
    from locum.report.pages import write_report

    print(f"Report: {write_report(run)}")


@app.command()
def prune(
    cache: Annotated[Path, typer.Argument(metavar="CACHE", help="The cache of preprocessed scans.")] = Path(
        "locum-cache"
    ),
    days: Annotated[float, typer.Option(metavar="N", min=0, help="Keep what was used in the last N days.")] = 30,
) -> None:
    """Delete the preprocessed scans that no study has used lately. They are made again when needed."""
    from locum.cohort import cache as entries

    deleted, size, kept = entries.prune(cache, days)
    print(f"Deleted {deleted} entries ({size / 1e6:,.1f} MB), and kept {kept} used in the last {days:g} days.")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A name that the console can't show must not end the command.
    warnings.filterwarnings("ignore", module="pydicom|highdicom")  # About tags that have no bearing on the pixels.
    warnings.filterwarnings("ignore", "`broadcast_buffers`")  # Its successor is in the newest PyTorch only.
    try:
        if sys.argv[1:2] == ["train"]:  # Building the tasks' options would double the time that other help takes.
            from locum.cli.train import add_commands

            add_commands(train, "".join(sys.argv[2:3]))
        app(prog_name="locum")
    except InputError as error:
        count = len(error.problems)
        lines = [f"{count} problems:"] if count > 1 else []
        most = count if sys.argv[1] == "check" else MAX_PROBLEMS_SHOWN
        lines += [f"{'  - ' if count > 1 else 'Error: '}{problem}" for problem in error.problems[:most]]
        lines += [f"  and {count - most} more, which 'locum check' lists."] if count > most else []
        print(*lines, sep="\n", file=sys.stderr)
        sys.exit(2)
    except ModuleNotFoundError as error:
        print(
            f"Error: this needs the package '{error.name}'. Install all of Locum, without --no-deps. An installation"
            " without PyTorch can only predict and register, with a folder from 'locum export'.",
            file=sys.stderr,
        )
        sys.exit(2)
