import json
import shutil
from pathlib import Path

import pytest

import canter
from canter.io.folder import Folder
from tests.spy import train

SMALL = {"rollout": 8, "epochs": 1, "minibatches": 1, "hidden": (8,)}
HOSTILE = "<img src=x onerror=document.title=1>$\\oops{$ &amp; 名"


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    out = tmp_path_factory.mktemp("sample")
    return train("ppo", "CartPole-v1", steps=1024, log_every=256, out=out, **SMALL).path


@pytest.fixture
def make(sample):
    def make(name, scores, env="CartPole-v1", metrics=(), **agent):
        """Copies of a real run, one for each seed, whose returns rise to these scores."""
        for seed, score in enumerate(scores):
            folder = Folder(shutil.copytree(sample, Path("runs", name, f"seed-{seed}")))
            settings, rows = folder.read_settings(), folder.read_metrics()
            settings["options"]["seed"], settings["env"] = seed, env
            folder.write_settings(settings | {"agent": settings["agent"] | agent})
            (folder.path / "metrics.jsonl").unlink()
            for row in rows:
                value = score * row["steps"] / 1024
                folder.log(row | {"return_mean": value} | {n: k * value for n, k in metrics})

    return make


def test_groups_scores_and_chances(run, make):
    make("a", [1, 2, 3, 100], gamma=0.5)
    make("b", [0, 2, 50, 60], gamma=0.9)
    result = run("report runs runs/a --no-clips --figures pdf")
    task = result["tasks"]["CartPole-v1"]
    assert result["runs"] == 8 and not result["skipped"]
    found = [(group["label"], group["iqm"]) for group in task["groups"]]
    assert found == [("ppo, gamma=0.9", 26), ("ppo, gamma=0.5", 2.5)]
    assert task["improvement"][0]["probability"] == 7.5 / 16
    assert [Path(file).read_bytes()[:4] for file in result["figures"]] == [b"%PDF"] * 3
    lowest = canter.report("runs", minimize=True, clips=False, figures=None).tasks["CartPole-v1"]
    assert lowest["groups"][0]["iqm"] == 2.5 and lowest["improvement"][0]["probability"] == 7.5 / 16


def test_tasks_are_scaled_before_they_are_pooled(make):
    for env, scale in (("A-v0", 1), ("B-v0", 1000)):
        make(f"good{env}", [3 * scale, 4 * scale], env, gamma=0.5)
        make(f"poor{env}", [0, scale], env, gamma=0.9)
    overall = canter.report("runs", figures=None).tasks["All tasks"]
    assert [group["iqm"] for group in overall["groups"]] == [0.875, 0.125]


def test_a_damaged_run_is_named_and_in_no_figure(run, make):
    def cut(path):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

    def append(text):
        return lambda path: path.write_text(path.read_text() + text)

    faults = [
        ("run.json", cut),
        ("run.json", Path.unlink),
        (
            "run.json",
            lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | {"agent": 1})),
        ),
        ("metrics.jsonl", cut),
        ("metrics.jsonl", Path.unlink),
        ("metrics.jsonl", append("[1]\n")),
        ("metrics.jsonl", append('{"steps": 2000, "seconds": 9, "return_mean": NaN}\n')),
        ("policy.safetensors", cut),
    ]
    make("a", [1000] * len(faults) + [1, 3])
    for seed, (file, damage) in enumerate(faults):
        damage(Path(f"runs/a/seed-{seed}/{file}"))
    result = run("report runs typo --no-clips --figures none")
    assert list(result["skipped"]) == ["typo", *(f"runs/a/seed-{n}" for n in range(len(faults)))]
    assert result["tasks"]["CartPole-v1"]["groups"][0]["scores"] == [1, 3]
    assert all(name in Path("report.html").read_text() for name in result["skipped"])
    assert "no run to report on" in run("report runs/a/seed-0", 2)["error"]


def test_repeated_seeds_and_unfinished_runs_are_not_averaged_together(make):
    make("before", [1, 2])
    make("after", [5, 6, 7])
    folder = Folder(Path("runs/after/seed-2"))
    settings = folder.read_settings()
    settings["options"]["steps"] = 2048
    folder.write_settings(settings)
    groups = canter.report("runs", clips=False, figures=None).tasks["CartPole-v1"]["groups"]
    assert [group["scores"] for group in groups] == [[7], [5, 6], [1, 2]]
    assert "unfinished" in groups[0]["label"] and groups[1]["label"] == "ppo: after"


def test_it_neither_overwrites_a_strangers_file_nor_runs_a_runs_code(run, make):
    Path("trap.py").write_text("open('ran', 'w')")
    make("a", [1], env={"$code": "trap:Env"})
    Path("report.html").write_text("mine")
    assert "not a report" in run("report runs", 2)["error"]
    run("report runs --clips --out other.html --figures none")
    assert "--trust" in Path("other.html").read_text() and not Path("ran").exists()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(make):
    from playwright.sync_api import sync_playwright

    levels = [("eval_return", 1), ("eval_train_return", 2)]
    make(HOSTILE, [30, 40, 50], metrics=levels, optimizer=HOSTILE)
    make("plain", [10, 20, 35], metrics=levels)
    found, requests = canter.report("runs", out="deep/page.html", trust=False), []
    alone = shutil.move(found.path, "alone.html")
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.goto(Path(alone).absolute().as_uri())
        text = page.inner_text("body")
        assert f"{HOSTILE}/seed-0" in text and page.title() == "Report on 6 runs"
        for heading in ("unseen levels", "Probability of", "Settings that differ", "time went"):
            assert heading in text
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) == len(found.figures) + 1 and min(widths) >= 300  # and the clip
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
    assert [url for url in requests if not url.startswith("data:")] == [requests[0]]
