import json
import statistics
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.catalogue import METHODS
from canter.config import Plan
from canter.core.interrupts import Interrupts
from canter.core.seeds import derive_seed
from canter.tuning.bench import Bench
from canter.tuning.spaces import Dimension, dimensions_of, in_shape
from tests.spy import train
from tests.tasks import Licensed

SMALL = {"rollout": 8, "epochs": 2, "minibatches": 1, "hidden": (8,), "num_envs": 4, "steps": 1600}
RATES = {"learning_rate": "log(1e-7, 1e-1)"}


def tune(env="ProbeMatch-v0", **settings):
    return canter.tune("ppo", env, **{"progress": False, "seeds": 2, **SMALL, **settings})


def test_a_search_finds_what_the_defaults_miss_and_its_config_trains_that(run):
    task = {"env_kwargs": {"continuous": True}}
    search = tune(space=RATES, trials=12, fresh_seeds=3, addons=["normalize_obs(clip=5)"], **task)
    best, untuned = search.best, train("ppo", "ProbeMatch-v0", **SMALL, **task).policy
    assert best["seeds"] == [2, 3, 4]
    assert best["mean"] > 0.9 > canter.evaluate(untuned, "ProbeMatch-v0", **task).mean
    assert run(f"train --config {search.config} --seed 2 --out won")["steps"] == 1600
    stored = json.loads(Path("won/run.json").read_text())
    assert stored["agent"]["learning_rate"] == best["settings"]["learning_rate"]
    assert stored["addons"][0][1]["clip"] == 5
    fresh = derive_seed(0, "fresh seeds")
    assert canter.evaluate("won", "ProbeMatch-v0", 20, fresh, **task).mean == best["scores"][0]


@pytest.mark.parametrize("minimize", [False, True])
def test_a_trial_worse_than_the_median_is_pruned_at_its_second_check(monkeypatch, minimize):
    monkeypatch.setattr(
        Bench, "scores", lambda _, plan, seed, at, purpose: [plan.agent.gamma] * len(at)
    )
    settings = {"space": {"gamma": "uniform(0, 1)"}, "trials": 20, "minimize": minimize}
    search, finished, sign = tune(**settings), [], -1 if minimize else 1
    for trial in search.trials:
        score = sign * trial["settings"]["gamma"]
        behind = len(finished) >= 5 and score < statistics.median(finished)
        assert (trial["state"], len(trial["scores"])) == (
            ("pruned", 2) if behind else ("finished", 10)
        )
        finished += [] if behind else [score]
    assert len(finished) < 20 and search.best["search_score"] == sign * max(finished)
    assert {trial["state"] for trial in tune(prune=False, **settings).trials} == {"finished"}


def test_floats_share_one_program_and_train_as_they_would_alone():
    base = Plan.resolve("ppo", "Pendulum-v1", {**SMALL, "steps": 64}).with_evaluation()
    changes = [{}, {"gamma": 0.5, "initial_std": 0.2, "learning_rate": "linear(0.05, 0)"}]
    with Bench(Interrupts()) as bench:
        shared = [list(bench.scores(base.changed(c), 0, [1], "x")) for c in changes]
        assert len(bench.programs.keys() - {"begin"}) == 1 and shared[0] != shared[1]
        list(bench.scores(base.changed({"activation": "relu"}), 0, [1], "x"))
        assert len(bench.programs.keys() - {"begin"}) == 2
    alone = train("ppo", "Pendulum-v1", **{**SMALL, "steps": 64, **changes[1]}).policy
    seed = derive_seed(0, "x")
    assert canter.evaluate(alone, "Pendulum-v1", 20, seed).mean == shared[1][0]


def test_a_stopped_search_resumes_to_the_unbroken_one(run, monkeypatch):
    settings = {"space": RATES, "trials": 12, "seeds": 1, "fresh_seeds": 1, "steps": 320}
    whole, scores, calls = tune(**settings), Bench.scores, iter(range(10**6))

    def stop_once(*args):
        if next(calls) == 11:
            raise KeyboardInterrupt
        return scores(*args)

    monkeypatch.setattr(Bench, "scores", stop_once)
    with pytest.raises(canter.Interrupted) as stop:
        tune(out="search", **settings)
    assert len(stop.value.run.trials) == 10
    assert run("resume search")["trials"] == whole.trials
    assert next(calls) == 15  # two more trials, and the fresh seed
    assert len(tune(out="search", **settings | {"trials": 13}).trials) == 13
    with pytest.raises(canter.SettingError, match="steps=320"):
        tune(out="search", **settings | {"steps": 640})


def test_on_the_host_simulators_are_opened_once_and_bad_trials_are_passed_over():
    space = {"learning_rate": [1e-3, 1e30], "optimizer": ["sgd"], "minibatches": [1, 2]}
    small = {"num_envs": 1, "steps": 16, "rollout": 8, "hidden": (8,), "max_grad_norm": None}
    how = {"trials": 4, "seeds": 1, "fresh_seeds": 1, "eval_envs": 1, "eval_episodes": 2}
    env = {"env": Licensed, "env_kwargs": {"ledger": "ledger"}, "activation": "relu"}
    search = canter.tune("ppo", space=space, progress=False, **env, **small, **how)
    assert {trial["state"] for trial in search.trials} == {"finished", "diverged"}
    assert search.best["settings"]["learning_rate"] == 1e-3
    assert Path("ledger").read_text().split() == ["1", "1", "-1", "-1"] * 2


@pytest.mark.parametrize("method", METHODS)
def test_each_methods_own_space_is_floats_that_it_takes(method):
    plan = Plan.resolve(method, "CartPole-v1", {})
    dimensions = dimensions_of(plan.agent.search_space, plan)
    assert dimensions
    assert "learning_rate" in dimensions or "learning_rate" not in plan.agent.hints()
    assert not {one.kind for one in dimensions.values()} & {"int", "choice"}


def test_a_number_scales_a_schedule():
    plan = Plan.resolve("ppo", "CoinRun-v0", {"clip_range": "linear(0.2, 0.1)"})
    scaled = in_shape(plan, {"learning_rate": 0.04, "clip_range": 0.4, "gamma": 0.5})
    assert scaled == {
        "learning_rate": "piecewise([0, 0.5, 1], [0.04, 0.03, 0.0])",
        "clip_range": "linear(0.4, 0.2, until=1.0)",
        "gamma": 0.5,
    }


@given(st.sampled_from(["uniform", "log", "near_one"]), st.floats(1e-6, 0.4), st.floats(0, 1))
def test_a_draw_stays_in_its_range(kind, low, share):
    dimension = Dimension.of("x", f"{kind}({low}, {low + 0.5})")
    ends = dimension.distribution()
    assert low <= dimension.value(ends.low + share * (ends.high - ends.low)) <= low + 0.5


def test_choices_as_people_write_them():
    assert Dimension.of("x", " Choice(relu, [64, 64], none)").values == ("relu", [64, 64], None)
    assert Dimension.of("x", "[(8, 8), 2]").values == ((8, 8), 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--search gama=uniform(0,1)", "Did you mean 'gamma'"),
        ("--search gamma=uniform(0,2)", "from 0 to 1"),
        ("--search gamma=log(0,1)", "above 0"),
        ("--search gamma=0.5", "list of choices"),
        ("--search epochs=uniform(1,4)", "whole number"),
        ("--search gamma=uniform(0,1) --gamma 0.5", "both set and searched"),
        ("--monitor distance --rollout 8 --epochs 1", "no finite number"),
        ("--set env.colour=1", "Check env_kwargs"),
        ("--search seed=int(1,5)", "same in every trial"),
    ],
)
def test_mistakes_are_found_before_a_folder_is_made(run, flags, message):
    assert message in run(f"tune ppo CartPole-v1 {flags}", 2)["error"]
    assert not list(Path().iterdir())


def test_a_missing_extra_is_one_line(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert run("tune ppo CartPole-v1", 2)["error"].endswith("pip install '.[tune]'")
