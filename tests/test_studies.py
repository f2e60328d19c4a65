"""Training on a game with levels, and the study."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import canter
from canter import studies
from canter.analysis import blind, generalization
from canter.config import Plan
from canter.sweeps import arms_of
from tests.spy import train

MAZE = "CoinRunMaze-v0"
TINY = "--preset no --hidden 8 --rollout 8 --epochs 1 --minibatches 1 --num-envs 4 --steps 64"


@pytest.mark.slow
def test_training_from_pixels_reports_success_on_both_kinds_of_level(run):
    line = "--num-envs 4 --steps 256 --set env.num_levels=5 --time-limit 60"
    trained = run(f"train ppo CoinRun-v0 {line} --eval-episodes 8 --out run")
    assert trained["runner"] == "fused" and 0 <= trained["eval_train_success"] <= 1
    assert trained["eval_return"] == pytest.approx(10 * trained["eval_success"])
    rows = Path("run/metrics.jsonl").read_text().splitlines()
    assert len(rows) == 2 and all("eval_success" in json.loads(row) for row in rows)
    scored = run("eval run --episodes 8")
    assert (scored["actions"], scored["episodes"], scored["train"]["episodes"]) == ("sampled", 8, 8)
    assert scored["mean"] == pytest.approx(10 * scored["success_rate"])
    assert scored["train"]["protocol"]["level_seeds"] == [0, 4]
    assert scored["protocol"]["level_seeds"] == [2**31, 2**32 - 1]
    policy = canter.load("run/policy.safetensors")
    assert policy.spec.overlay == (13, 26)
    again = canter.evaluate(policy, "canter/CoinRun-v0", 8, time_limit=60)
    assert json.loads(json.dumps(again.to_json())).items() <= scored.items()


def test_test_levels_cannot_be_trained_on():
    with pytest.raises(canter.SettingError, match="stay unseen"):
        train("ppo", MAZE, env_kwargs={"split": "test"})


def test_presets_suit_the_view_and_the_papers_are_there_by_name():
    def plan(env, **given):
        return Plan.resolve("ppo", env, given)

    assert plan("CoinRun-v0").agent.hidden == (128,)
    assert plan("canter/CoinRun-v0", env_kwargs={"view": "symbolic"}).agent.hidden == (128, 128)
    assert plan("CoinRun-v0", preset="gpu").agent.encoder == "patch_pooled"
    assert plan(MAZE, preset="Paper").agent.memory == "lstm"
    paper = plan("BigfishEasy-v0", preset="paper", env_kwargs={"start_level": 5})
    assert (paper.agent.encoder, paper.agent.rollout, paper.options.num_envs) == ("impala", 256, 64)
    assert paper.options.env_kwargs == {"num_levels": 200, "start_level": 5}
    with pytest.raises(canter.SettingError, match="Did you mean 'paper'"):
        plan("CoinRun-v0", preset="papers")


def test_arms_are_read_as_people_type_them():
    text = "None, cutout(boxes=2, largest=0.5)+weight_decay=1e+0, Batch-Norm"
    arms = arms_of("ppo", "CoinRun-v0", ["Unbounded, 1e3", 20], [text, canter.Invert(chance=1)], {})
    assert [arm.levels for arm in arms[::4]] == [20, 1000, 0]
    assert [arm.plan.options.env_kwargs["num_levels"] for arm in arms[::4]] == [20, 1000, 0]
    plain, cut, normed, inverted = (arm.plan for arm in arms[:4])
    assert (plain.addons, cut.addons) == ((), (canter.Cutout(boxes=2, largest=0.5),))
    assert cut.agent.weight_decay == 1 and normed.agent.batch_norm and not plain.agent.batch_norm
    assert arms[3].name == "levels-20_invert-chance-1.0" and inverted.addons[0].chance == 1
    assert [arm.levels for arm in arms_of("ppo", "CoinRun-v0", None, "none,cutout", {})] == [
        500
    ] * 2


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {}, "game with levels"),
        (MAZE, {"levels": "1,000"}, "not 1,000"),
        (MAZE, {"levels": "-5"}, "each of levels"),
        (MAZE, {"regularisers": "none,cutuot"}, "Did you mean 'cutout'"),
        (MAZE, {"regularisers": "dropout"}, "dropout=0.1"),
        (MAZE, {"regularisers": "cutout,Cutout"}, "twice"),
        (MAZE, {"regularisers": "none,cutout", "env_kwargs": {"view": "symbolic"}}, "needs images"),
        (MAZE, {"levels": 5, "env_kwargs": {"num_levels": 3}}, "set twice"),
    ],
)
def test_a_bad_study_is_refused_before_anything_is_trained(env, settings, message):
    with pytest.raises(canter.SettingError, match=message):
        canter.study("ppo", env, **settings)
    assert not list(Path().iterdir())


def test_a_study_resumes_grows_and_never_mixes_settings(run, monkeypatch):
    line = f"study ppo {MAZE} {TINY} --set env.view=symbolic --eval-every 0 --time-limit 20"
    line += " --levels unbounded,2 --episodes 10 --out study"
    scoring, scored = studies.scoring, []

    def stop_at_the_second(*args, **kwargs):
        scored.append(args[1].seed)
        if len(scored) == 2:
            raise KeyboardInterrupt
        return scoring(*args, **kwargs)

    monkeypatch.setattr(studies, "scoring", stop_at_the_second)
    stopped = run(f"{line} --seeds 1", 130)
    assert stopped["interrupted"] and [arm["levels"] for arm in stopped["arms"]] == [2]
    first = Path("study/levels-2_none/seed-0/policy.safetensors").stat().st_mtime_ns

    resumed = run("resume study")
    assert [arm["levels"] for arm in resumed["arms"]] == [2, None]
    assert resumed["arms"][0] == stopped["arms"][0] and resumed["blind"] == stopped["blind"]
    grown = run(f"{line} --seeds 2")
    assert scored == [0, 0, 0, 1, 1]
    assert Path("study/levels-2_none/seed-0/policy.safetensors").stat().st_mtime_ns == first
    for arm in grown["arms"]:
        assert arm["interval_over"] == "seeds" and [one["seed"] for one in arm["runs"]] == [0, 1]
        assert arm["test"]["mean"] == np.mean([one["success_rate"] for one in arm["runs"]])
    assert json.loads(Path("study/results.json").read_text())["arms"] == grown["arms"]
    assert Image.open("study/study.png").size == (960, 660)
    assert run("eval study/levels-2_none --episodes 10")["train"]["episodes"] == 20
    assert "gamma=0.99, not 0.5" in run(f"{line} --gamma 0.5", 2)["error"]
    assert "time_limit=20, not None" in run(line.replace(" --time-limit 20", ""), 2)["error"]


def test_intervals_are_over_seeds_and_labels_stay_text():
    def score(test, train):
        return {
            "success_rate": test,
            "success_interval": [0, 1],
            "train": train and score(train, None),
        }

    label = r"$\notmath$"
    arms = [
        (5, label, {0: score(0.5, 0.9), 1: score(0.52, 1.0)}),
        (5, "none", {0: score(0.4, 0.9)}),
    ]
    results = generalization.summarise({"method": "ppo", "env": "Game"}, arms, score(0.3, None))
    assert results["arms"][0]["test"]["interval"] == pytest.approx([0.383, 0.637], abs=1e-3)
    assert results["arms"][0]["train"]["interval"][1] == 1
    assert results["arms"][0]["gap"] == pytest.approx(0.44)
    assert "51.0 (38.3 to 63.7)" in generalization.table(results)
    assert generalization.draw(results).startswith(b"\x89PNG")


def test_the_blind_search_finds_a_cycle_that_no_single_action_or_pair_matches():
    wanted = np.tile([2, 2, 0], 8)

    def score(cycle):
        return cycle[np.arange(24) % len(cycle), wanted].mean()

    assert score(blind._search(score, 3, 400)[0]) > 0.95
