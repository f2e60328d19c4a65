"""Playing episodes into a window, a video, or both."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from canter.analysis.plots import as_file, reward_plot
from canter.core.errors import SettingError
from canter.core.settings import Count, Natural, Positive, Settings
from canter.envs.options import EnvOptions
from canter.io.files import write_output
from canter.viewing.keyboard import bindings_for, describe, person
from canter.viewing.stage import Episode, Stage, acting, staged
from canter.viewing.video import recording, writer_for
from canter.viewing.window import Closed, Window

VIDEO_STEPS = 10_000  # at which a video ends, unless `steps` says otherwise


class Show(Settings):
    out: str | None = None  # a GIF or an MP4, in place of the window
    episodes: Count | None = None  # by default 1 for a video, and in a window until it is closed
    steps: Count | None = None
    seed: Natural = 0
    fps: Positive | None = None  # by default the environment's own
    deterministic: bool | None = None
    keyboard: bool = False
    keys: str | dict[Any, Any] | None = None
    plot: str | None = None  # a PNG or a PDF of the rewards


def play(
    policy: Any, env: Any, options: EnvOptions, show: Show, say: Callable[[str], None]
) -> list[Episode]:
    """Closing the window, or Ctrl-C, ends it early, with the video and the plot whole."""
    windowed = show.keyboard or show.out is None
    if show.out:
        writer_for(Path(show.out))
    if show.plot and Path(show.plot).suffix.lower() not in (".png", ".pdf"):
        raise SettingError(f"Cannot tell the format of {show.plot}. Name it .png or .pdf.")
    if show.keys and not show.keyboard:
        raise SettingError("keys are for a person to play with. Add --keyboard.")
    most_episodes = show.episodes or (None if windowed or show.steps else 1)
    most_steps, steps = show.steps or (None if windowed else VIDEO_STEPS), 0
    played: list[Episode] = []
    with ExitStack() as stack:
        stage = stack.enter_context(staged(env, options, show.seed))
        fps, player = show.fps or stage.fps, acting(policy, stage, show.seed, show.deterministic)
        title = f"canter: {env}" if isinstance(env, str) else "canter"
        window = stack.enter_context(Window(title, fps)) if windowed else None
        if window and show.keyboard:
            bindings = bindings_for(stage, window, show.keys)
            player = person(stage, window, bindings)
            say(describe(bindings))
        add = stack.enter_context(recording(Path(show.out), fps)) if show.out else None
        with suppress(Closed, KeyboardInterrupt):
            for picture, episode in stage.play(player, show.seed):
                steps += bool(episode.rewards)
                played[len(played) - bool(episode.rewards) :] = [episode]
                if episode.ended:
                    say(f"Episode {len(played)}: {episode}")
                if add:
                    add(picture)
                if window:
                    window.show(picture, _caption(len(played), episode), episode.rewards)
                if steps == most_steps or (episode.ended and len(played) == most_episodes):
                    break
    played = [episode for episode in played if episode.rewards]
    if played and not played[-1].ended:
        say(f"Episode {len(played)}: {played[-1]}")
    if show.plot:
        figure = reward_plot([episode.rewards for episode in played])
        write_output(Path(show.plot), as_file(figure, Path(show.plot).suffix[1:].lower()))
    return played


def record_clip(policy: Any, stage: Stage, path: Path, steps: int, widest: int) -> Episode:
    """One episode, or its first `steps` steps. Every clip starts alike."""
    with recording(path, stage.fps, widest) as add:
        for picture, episode in stage.play(acting(policy, stage, 0, None), 0):
            add(picture)
            if episode.ended or len(episode.rewards) >= steps:
                break
    return episode


def _caption(number: int, episode: Episode) -> str:
    last = f", reward {episode.rewards[-1]:.3g}" if episode.rewards else ""
    return f"Episode {number}, step {len(episode.rewards)}{last}, return {sum(episode.rewards):.5g}"
