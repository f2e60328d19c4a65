"""From run folders to a report."""

import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np

from canter.analysis.statistics import interquartile_mean
from canter.core.errors import CanterError, SettingError, StorageError, unknown
from canter.core.parsing import coerce
from canter.envs.sources import is_free
from canter.io.files import write_output
from canter.io.folder import Folder
from canter.reports import sections
from canter.reports.page import SIGNATURE, Page
from canter.reports.records import Group, Record, gather, groups_of
from canter.run import load_policy, stored_task
from canter.viewing.playing import record_clip
from canter.viewing.stage import staged

MOST_CLIPS, CLIP_STEPS, CLIP_WIDTH = 4, 300, 320
USUAL_METRICS = "eval_return", "return_mean", "ope_dm", "validation_accuracy"
Place = str | PathLike[str]


@dataclass(frozen=True)
class Findings:
    """A written report. `tasks` holds the figures of its tables, and `skipped` the causes."""

    path: Path
    figures: list[Path]
    runs: int
    tasks: dict[str, Any]
    skipped: dict[str, str]

    def __fspath__(self) -> str:
        return str(self.path)


def report(
    *runs: Any,
    out: Place = "report.html",
    figures: Literal["png", "pdf", None] = "png",
    metric: str | None = None,
    minimize: bool = False,
    clips: bool | None = None,
    trust: bool = False,
) -> Findings:
    """Write one HTML page on every run in or under some folders, and its figures beside it.

    Runs are scored by their last `metric`: by default the evaluation's return if all on a task
    have one, or else that of training. `clips` plays the user's own simulators too, or none.
    """
    figures = coerce("figures", figures, Literal["png", "pdf", None])
    path, sign = _place(Path(out).expanduser()), -1 if minimize else 1
    places = [one for run in runs for one in ([run] if isinstance(run, str | PathLike) else run)]
    records, skipped = gather(map(Path, places))
    tasks = _tasks(records, metric, sign, skipped)
    if not tasks:
        causes = " ".join(f"{name}: {cause}" for name, cause in list(skipped.items())[:3])
        raise StorageError(f"There is no run to report on. {causes or 'Give a folder of runs.'}")
    count = sum(len(group.runs) for _, groups in tasks.values() for group in groups)
    page = Page(f"Report on {count} run{'s' * (count > 1)}", figures)
    if skipped:
        page.heading(f"{len(skipped)} skipped", 2)
        page.table(["Folder", "Why it is in no figure"], skipped.items(), warning=True)
    results = _overall(page, tasks, sign)
    for number, (task, (key, groups)) in enumerate(tasks.items(), 1):
        stem = f"{number}-{task[:60]}"
        page.heading(task, 2)
        for drawn in dict.fromkeys([key, metric or "return_mean"]):
            if any(score is not None for group in groups for score in group.scores(drawn)):
                sections.curves(page, stem, task, groups, drawn)
        sections.generalization(page, stem, task, groups)
        scores = {group.label: [group.scores(key)] for group in groups}
        results[task] = sections.comparison(page, stem, task, scores, sections.meaning(key), sign)
        results[task]["metric"] = key
        sections.settings(page, groups)
        sections.times(page, stem, task, groups)
        if clips is not False and number <= MOST_CLIPS and groups[0].settings["env"]:
            _clip(page, groups[0], key, bool(clips), trust)
        sections.runs(page, groups, key)
    folder = path.with_name(f"{path.stem}-figures")
    files = {
        folder / re.sub(r"[^\w.]+", "-", name, flags=re.A): x for name, x in page.figures.items()
    }
    for file, data in {**files, path: page.html()}.items():
        write_output(file, data)
    return Findings(path, list(files), count, results, skipped)


def _place(out: Path) -> Path:
    path = out if out.suffix.lower() in (".html", ".htm") else out / "report.html"
    if out.suffix.lower() in (".pdf", ".png"):
        raise SettingError(f"A report is HTML, not {out.name}. For its figures, use --figures pdf.")
    if path.is_file():
        with path.open("rb") as file:
            if (start := file.read(200)) and SIGNATURE.encode() not in start:
                raise StorageError(f"{path} is not a report of canter's. Choose another name.")
    return path


def _tasks(
    records: Sequence[Record], metric: str | None, sign: int, skipped: dict[str, str]
) -> dict[str, tuple[str, list[Group]]]:
    """For each environment, the metric that scores it, and its groups from the best down."""
    known = {name: None for run in records for row in run.rows for name in row} if metric else {}
    if known and metric not in known:
        raise unknown("metric", metric, known)
    by_env: dict[str, list[Record]] = {}
    for run in records:
        task = run.settings["env"] or " and ".join(Path(str(x)).name for x in run.settings["data"])
        by_env.setdefault(str(task).removeprefix("canter/"), []).append(run)
    tasks = {}
    for task, runs in by_env.items():
        shared = (key for key in USUAL_METRICS if all(run.last(key) is not None for run in runs))
        key = metric or next(shared, "return_mean")
        other = "--metric chooses another."
        skipped |= {
            str(run.path): f"It has no {key}. {other}" for run in runs if run.last(key) is None
        }
        groups = groups_of([run for run in runs if run.last(key) is not None])
        merits = [sign * interquartile_mean([group.scores(key)]).mean for group in groups]
        if groups:
            tasks[task] = key, [groups[i] for i in np.argsort(np.negative(merits), kind="stable")]
    return tasks


def _overall(page: Page, tasks: dict[str, tuple[str, list[Group]]], sign: int) -> dict[str, Any]:
    """Compare the groups that are on every task, each scaled from its worst run to its best."""
    scaled = []
    for key, groups in tasks.values():
        scores = {group.label: sign * np.array(group.scores(key)) for group in groups}
        every = np.concatenate(list(scores.values()))
        scaled.append(
            {n: ((x - every.min()) / (np.ptp(every) or 1)).tolist() for n, x in scores.items()}
        )
    shared = {n: [task[n] for task in scaled] for n in scaled[0] if all(n in t for t in scaled)}
    if len(tasks) < 2 or len(shared) < 2:
        return {}
    ranked = dict(sorted(shared.items(), key=lambda item: -interquartile_mean(item[1]).mean))
    page.heading(title := "All tasks", 2)
    about = "score, from 0 for a task's worst run to 1 for its best"
    return {title: sections.comparison(page, "0-all", title, ranked, about, 1)}


def _clip(page: Page, group: Group, key: str, asked: bool, trust: bool) -> None:
    """Of the median run, since the best one would flatter its group."""
    run = sorted(group.runs, key=lambda run: run.last(key) or 0)[(len(group.runs) - 1) // 2]
    page.heading("The policy")
    about, video = f"{run.name}, the median run of {group.label}", Folder(run.path).videos()[-1:]
    if video and video[0].resolve().parent == run.path / "videos":  # a link could lead anywhere
        page.image(video[0].read_bytes(), "gif", f"{about}: its last video from training.")
    elif asked or is_free(run.settings["env"]):
        try:
            policy = load_policy(run.path, False, trust, {})
            env, options = stored_task(run.path, policy.spec, None, trust, {})
            with tempfile.TemporaryDirectory() as folder, staged(env, options, 0) as stage:
                file = Path(folder, "clip.gif")
                episode = record_clip(policy, stage, file, CLIP_STEPS, CLIP_WIDTH)
                page.image(file.read_bytes(), "gif", f"{about}: {episode}.")
        except CanterError as error:
            page.text(f"There is no clip. {error}")
    else:
        page.text("There is no clip, since canter starts your own simulator only with --clips.")
