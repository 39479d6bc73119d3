"""What the user sees: results, and progress as a bar on a terminal or as plain lines in a log."""

import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

import rich.console
import rich.progress

from locum.interruption import Stopped, stopping_at_once
from locum.progress import Progress, duration

if TYPE_CHECKING:
    from locum.study.run import Run

SECONDS_BETWEEN_LINES = 15


class Lines(Progress):
    def say(self, message: str) -> None:
        print(message, file=sys.stderr, flush=True)

    def begin(self, label: str, total: float) -> None:
        self.label, self.total, self.done = label, total, 0.0
        self.began = self.shown = monotonic()
        self.announce()

    def advance(self, amount: float = 1, label: str | None = None) -> None:
        self.done += amount
        self.label = label or self.label
        self.show()

    def announce(self) -> None:
        self.say(f"{self.label}...")

    def show(self) -> None:
        if monotonic() - self.shown >= SECONDS_BETWEEN_LINES:
            self.shown = monotonic()
            self.say(f"{self.label}; {self.done / self.total:.0%} done, {self.time_left()}")

    def time_left(self) -> str:
        return f"about {duration((monotonic() - self.began) * max(self.total / self.done - 1, 0))} left"


class Bar(Lines):
    def __init__(self, bar: rich.progress.Progress) -> None:
        self.bar = bar
        self.task = bar.add_task("Starting", total=None, left="")

    def say(self, message: str) -> None:
        self.bar.console.print(message, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def announce(self) -> None:
        self.bar.reset(self.task, total=self.total, description=self.label, left="")

    def show(self) -> None:
        self.bar.update(self.task, completed=self.done, description=self.label, left=self.time_left())


@contextmanager
def showing_progress() -> Iterator[Progress]:
    """Ctrl-C or SIGTERM meanwhile ends the command with a line and the signal's exit status."""
    try:
        with stopping_at_once(), _progress() as progress:
            yield progress
    except Stopped as stopped:
        can_resume = sys.argv[1] in ("train", "predict", "register")
        print("Stopped." + " The same command goes on from here." * can_resume, file=sys.stderr)
        sys.exit(stopped.exit_status)


@contextmanager
def _progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield Lines()
        return
    columns = (
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TextColumn("{task.description}  {task.fields[left]}", markup=False),
    )
    with rich.progress.Progress(*columns, console=rich.console.Console(stderr=True), transient=True) as bar:
        yield Bar(bar)


def print_sections(sections: Mapping[str, Sequence[str]]) -> None:
    for title, lines in sections.items():
        if lines:
            print(title, *(f"  {line}" for line in lines), "", sep="\n")


def print_findings(findings: Mapping[str, Any]) -> None:
    main = findings["main_metric"]
    print(f"\n{findings['verdict']['headline']}. {findings['verdict']['explanation']}\n")
    width = max(map(len, findings["arms"]), default=0)
    for arm, figures in findings["arms"].items():
        if (figure := figures[main])["value"] is not None:
            interval = f"({figure['low']:.3f} to {figure['high']:.3f})"
            print(f"  {arm:<{width}}  {findings['metric_names'][main]} {figure['value']:.3f} {interval}")
    if findings["notice"]:
        print(f"\n{findings['notice']}")


def print_run(run: "Run", cases: Path, out: Path) -> None:
    print_findings(run.metrics)
    command = shlex.join(["locum", "predict", str(run.model), str(cases), "--out", str(out)])
    print(f"\nReport: {run.report}\nNext:   {command}")
