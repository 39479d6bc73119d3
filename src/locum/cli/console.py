"""Prints results, and shows progress as a bar in a terminal or as plain lines elsewhere."""

import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import rich.console
import rich.progress

from locum.interruption import Stopped, stop_on_signal
from locum.progress import Lines, Progress
from locum.report.summary import summary

if TYPE_CHECKING:
    from locum.study.run import Run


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
def show_progress() -> Iterator[Progress]:
    """Show progress. If Ctrl-C or SIGTERM arrives, end the command with a line and the signal's exit status."""
    try:
        with stop_on_signal(), _progress() as progress:
            yield progress
    except Stopped as stopped:
        can_resume = sys.argv[1] in ("train", "predict", "register")
        print("Stopped." + " Run the same command to resume." * can_resume, file=sys.stderr)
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


def print_run(run: "Run", cases: Path, out: Path) -> None:
    print(f"\n{summary(run.metrics)}")
    command = shlex.join(["locum", "predict", str(run.model), str(cases), "--out", str(out)])
    print(f"\nReport: {run.report}\nNext:   {command}")
