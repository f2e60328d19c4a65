"""Metrics for TensorBoard and for Weights & Biases."""

import json
import os
import re
import textwrap
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, Self

from canter.core.errors import SettingError
from canter.core.extras import require
from canter.core.parsing import coerce
from canter.io.files import writing


class Dashboards:
    """Writes under `folder`. `wandb` is True, or the name of a project."""

    def __init__(
        self,
        folder: str | PathLike[str],
        settings: Mapping[str, Any] | None = None,
        *,
        tensorboard: bool = False,
        wandb: bool | str = False,
    ) -> None:
        path, flat = Path(folder).expanduser().absolute(), _flat(settings or {})
        require_dashboards(tensorboard, wandb)
        self._boards: list[_TensorBoard | _Wandb] = []
        with writing(path):
            if tensorboard:
                self._boards.append(_TensorBoard(path, flat))
            if wandb:
                self._boards.append(_Wandb(path, flat, "canter" if wandb is True else wandb))

    def log(self, row: Mapping[str, float]) -> None:
        """Numbers by name, with `steps` among them. An empty row is passed over."""
        if row and self._boards:
            steps = coerce("A row's steps", row.get("steps"), int)
            values = {n: coerce(n, x, float) for n, x in row.items() if n != "steps"}
            for board in self._boards:
                board.log(steps, values)

    def close(self) -> None:
        while self._boards:
            self._boards.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def require_dashboards(tensorboard: bool, wandb: bool | str) -> None:
    if tensorboard:
        require("tensorboardX", "tensorboard")
    if isinstance(wandb, str) and not re.fullmatch(r"[^/\\#?%:]{1,128}", wandb):
        raise SettingError(f"wandb={wandb!r} cannot name a project. Leave out / \\ # ? % and :.")
    if wandb:
        os.environ["WANDB_ERROR_REPORTING"] = "false"  # which goes out even from an offline run
        require("wandb", "wandb")


class _TensorBoard:
    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        from tensorboardX import SummaryWriter
        from tensorboardX.summary import hparams

        folder = path / "tensorboard"
        # A resumed run logs its whole history again, and readers drop what came before.
        suffix = f".{len(list(folder.glob('events.*'))):04d}"
        self._writer = SummaryWriter(
            str(folder), purge_step=0, flush_secs=5, filename_suffix=suffix
        )
        for summary in hparams(dict(settings), {"return_mean": 0, "eval_return": 0}):
            self._writer.file_writer.add_summary(summary)
        as_code = textwrap.indent(json.dumps(settings, indent=1), "    ")  # not read as Markdown
        self._writer.add_text("settings", as_code, 0)

    def log(self, steps: int, values: Mapping[str, float]) -> None:
        from tensorboardX.proto.summary_pb2 import Summary

        scalars = [Summary.Value(tag=name, simple_value=x) for name, x in values.items()]
        self._writer.file_writer.add_summary(Summary(value=scalars), steps)

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, path: Path, settings: Mapping[str, Any], project: str) -> None:
        import wandb

        path.mkdir(parents=True, exist_ok=True)
        is_seed = re.fullmatch(r"seed-\d+", path.name)
        quiet: Any = {"silent": True, "console": "off", "disable_git": True, "x_disable_meta": True}
        self._run = wandb.init(
            mode="offline",
            dir=path,
            project=project,
            name=f"{path.parent.name}/{path.name}" if is_seed else path.name,
            group=path.parent.name[:128] if is_seed else None,
            config=dict(settings),
            reinit="create_new",
            settings=wandb.Settings(x_disable_stats=True, **quiet),
        )

    def log(self, steps: int, values: Mapping[str, float]) -> None:
        self._run.log(dict(values), step=steps)

    def close(self) -> None:
        self._run.finish()


def _flat(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As numbers and text, which is all that a dashboard can compare."""
    plain = bool | int | float | str
    return {
        n: x if isinstance(x, plain) else json.dumps(x, default=str) for n, x in settings.items()
    }
