import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import av
import numpy as np
import pytest
from gymnasium.spaces import Box
from PIL import Image, ImageGrab, ImageSequence

import canter
from canter.envs.builtin import BUILTINS
from tests.spy import train
from tests.tasks import Anything, OneLegal, Walk

SMALL = {"rollout": 8, "epochs": 1, "minibatches": 1, "hidden": (8,)}


def frames_of(path):
    if str(path).endswith(".mp4"):
        with av.open(path) as video:
            return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    with Image.open(path) as video:
        return [np.array(frame.convert("RGB")) for frame in ImageSequence.Iterator(video)]


@pytest.mark.parametrize("file", ["walk.gif", "deep/walk.mp4"])
def test_a_video_has_every_picture_and_each_episodes_last(run, file):
    result = run(f"play tests.tasks:Walk --episodes 2 --out {file} --plot rewards.pdf")
    assert [(e["length"], e["ended"], e["success"]) for e in result["episodes"]] == [
        (5, True, False)
    ] * 2
    bars = [(frame[:, 100, 0] > 128).sum() for frame in frames_of(file)]
    np.testing.assert_allclose(bars, [10, 60, 110, 160, 210, 260] * 2, atol=1)
    np.testing.assert_allclose(frames_of(file)[-1][30, 30], (255, 128, 0), atol=6)
    assert Path("rewards.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("name", [n for n, one in BUILTINS.items() if "classic" in one.entry])
def test_the_twins_draw_their_state(name):
    (episode,) = canter.play(name, out="twin.gif", steps=8, progress=False)
    frames = frames_of("twin.gif")
    assert len(episode.rewards) == 8 and len(frames) == 9 and frames[0].shape == (400, 600, 3)
    assert (frames[0] != frames[-1]).any()


def test_a_run_and_its_export_play_the_same_episodes(run):
    train("ppo", "CartPoleNoVelocity-v1", steps=1, out="run")
    run("export run pole.onnx")
    own, exported = (run(f"play {x} --episodes 2 --out a.gif") for x in ("run", "pole.onnx"))
    assert own == exported and own["mean"] > 5
    assert "trained on" in run("play run --env Acrobot-v1 --out a.gif", 2)["error"]


def test_random_play_keeps_to_the_mask_and_an_instance_is_left_as_it_was():
    class Drawn(OneLegal):
        metadata, render = Walk.metadata, Walk.render

    env = Drawn(in_obs=False)
    assert len(canter.play(env, out="a.gif", episodes=5, progress=False)) == 5
    assert env.render_mode is None


def test_with_no_renderer_the_observation_is_shown():
    canter.play(env=Anything(Box(0, 255, (8, 16), np.uint8)), out="a.gif", progress=False)
    assert frames_of("a.gif")[0].shape == (128, 256, 3)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tests.tasks:Counter --out a.gif", "nothing to show"),
        ("tests.tasks:Walk --out a.avi", ".gif or .mp4"),
        ("tests.tasks:Walk", "no display"),
        ("nowhere --out a.gif", "holds no run"),
        ("a.onnx --out a.gif", "Cannot read"),
        ("--out a.gif", "nothing to play"),
    ],
)
def test_mistakes_leave_no_file(run, monkeypatch, line, message):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    assert message in run(f"play {line}", 2)["error"] and not list(Path().iterdir())


def test_training_records_videos_and_learns_the_same():
    settings = {"steps": 64, "eval_envs": 1, **SMALL}
    filmed, plain = train("ppo", Walk, video_every=32, **settings), train("ppo", Walk, **settings)
    assert [len(frames_of(path)) for path in sorted(filmed.path.glob("videos/*"))] == [6, 6]
    assert filmed.policy.value([1]) == plain.policy.value([1])
    with pytest.raises(canter.SettingError, match="eval_envs=1"):
        train("ppo", Walk, video_every=32)


@pytest.fixture
def screen():
    if not (shutil.which("Xvfb") and shutil.which("xdotool")):
        pytest.skip("needs Xvfb and xdotool")
    command = ["Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-screen", "0", "640x480x24"]
    command.append("-noreset")  # or it restarts after each look at it, and turns the game away
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield os.environ | {"DISPLAY": f":{server.stdout.readline().strip()}"}
        server.terminate()


def test_a_person_plays_in_a_real_window(screen):
    def xdotool(*words):
        subprocess.run(["xdotool", *words], env=screen, check=True, timeout=240)

    def bar():
        picture = np.array(ImageGrab.grab(xdisplay=screen["DISPLAY"]).convert("RGB"))
        return (picture == (255, 128, 0)).all(-1).any(1).sum()

    def wait_for(rows):
        deadline = time.monotonic() + 240
        while bar() < rows:
            assert time.monotonic() < deadline and game.poll() is None
            time.sleep(0.02)

    line = "play tests.tasks:Walk --keyboard --keys left=0,right=1 --fps 3 --plot r.png --json"
    command, pipes = [sys.executable, "-m", "canter", *line.split()], subprocess.PIPE
    game = subprocess.Popen(command, env=screen, stdout=pipes, stderr=pipes, text=True)
    try:
        wait_for(10)
        xdotool("mousemove", "320", "200")  # with no window manager, keys go where the pointer is
        assert bar() == 10  # with no key held, the game waits
        for step, key in enumerate(["Right", "Left", "Right", "Right", "Left"], 1):
            xdotool("key", "--delay", "0", key)
            wait_for(10 + 50 * step)
        xdotool("key", "Escape")
        out, errors = game.communicate(timeout=240)
    finally:
        game.kill()
    assert json.loads(out)["mean"] == 3 and "Episode 1: return 3 in 5 steps" in errors
    assert Image.open("r.png").width > 500
