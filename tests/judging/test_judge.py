import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import canter
from canter.core.spec import FROM_LOG
from canter.judging.judge import Judge, Judging
from tests import tabular
from tests.tabular import linear_policy

UP, HORIZON = [0.9, 0.8, 0.8, 0.7, 0.4], 6
RETURNS = "is", "pdis", "wis", "wpdis", "dm", "dr"
PROGRAMS = {}


def judged(policy, columns, **how):
    log = canter.read_log(columns, data_memory=0.005)  # whose pages are all of one shape
    return Judge(log, policy.spec, Judging(**how), programs=PROGRAMS)(policy)


def assert_near(found, truth, tolerance, names=RETURNS):
    told = {name: found.estimates[name].mean for name in names}
    assert told == pytest.approx(dict.fromkeys(names, truth), rel=tolerance)


@pytest.mark.parametrize("greedy", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_every_estimate_finds_the_value_of_the_policy_as_it_will_act(greedy):
    truth = tabular.exact(np.round(UP) if greedy else UP, HORIZON)
    assert abs(truth - tabular.exact(0.6, HORIZON)) > 0.2 * truth  # the log's own
    assert tabular.exact(np.round(UP), HORIZON) > 1.15 * tabular.exact(UP, HORIZON)
    found = judged(tabular.policy(UP), tabular.play(0.6, 40_000, HORIZON, 0), deterministic=greedy)
    assert_near(found, truth, 0.05)
    assert not found.warnings and found.coverage == pytest.approx(1, abs=0.05)


def test_with_no_probabilities_unfinished_episodes_and_no_successors():
    log, cut = (
        tabular.play(0.6, 40_000, HORIZON, 1),
        np.random.default_rng(0).integers(1, 12, 40_000),
    )
    kept = log["step"] < cut[log["episode"]]
    log = {name: x[kept] for name, x in log.items() if name not in ("action_prob", "next_obs")}
    found = judged(tabular.policy(UP), log, deterministic=False)
    assert_near(found, tabular.exact(UP, HORIZON), 0.05)
    assert found.logged_return == pytest.approx(tabular.exact(0.6, HORIZON), rel=0.02)
    assert found.fitted_probabilities and "fitted" in str(found) and "Unfinished" in str(found)


def test_the_logging_policy_has_weights_of_one_and_gamma_discounts():
    log = tabular.play(UP, 15, HORIZON, 0)
    found = judged(tabular.policy(UP), log, deterministic=False, gamma=0.5)
    assert_near(found, (0.5 ** log["step"] * log["reward"]).sum() / 15, 1e-5, RETURNS[:4])
    assert found.effective_sample_size == pytest.approx(15)
    assert "20 episodes" in found.reasons["dm"]


def test_it_cannot_tell_of_actions_that_the_log_never_tried():
    log = tabular.play([0.5, 0, 0, 0, 0], 500, HORIZON, 0)
    found = judged(tabular.policy(1.0), log)
    assert not any(found.estimates.values()) and found.coverage < 0.8
    assert all(x["value"] is None for x in found.to_json()["estimates"].values())
    assert str(found).count("cannot tell") == 8


def bandit(action, reward, **more):
    ones = np.ones(len(action))
    return {"obs": ones[:, None] / 2, "action": action, "reward": reward, "done": ones, **more}


def test_always_the_second_arm_is_worth_one_even_to_a_policy_that_knows_no_other():
    arm = np.arange(16) % 2
    for actions, bias in ((Discrete(2), [0, 1]), (Discrete(1, start=1), 0)):
        policy = linear_policy(Box(0, 1), actions, 0, bias)
        policy = canter.Policy(policy.pure, canter.Spec(Box(0, 1), actions, origin=FROM_LOG))
        found = judged(policy, bandit(arm, arm, action_prob=0.5 + 0 * arm))
        assert_near(found, 1, 1e-6, RETURNS[:4])
    with pytest.raises(canter.DataError, match=r"'action_prob' holds '50.*at most 1"):
        judged(policy, bandit(arm, arm, action_prob=50 + 0 * arm))


def test_continuous_actions():
    action = np.random.default_rng(0).uniform(-2, 2, 4000)
    log = bandit(action, 3 - (action - 1) ** 2, action_prob=0.25 + 0 * action)
    policy = linear_policy(Box(0, 1), Box(-2, 2), 0, 0.25, initial_std=0.25)
    assert_near(judged(policy, log, deterministic=False), 2.5, 0.05)
    greedy = judged(policy, log)
    assert_near(greedy, 2.75, 0.02, ["dm"])
    assert greedy.reasons.keys() == greedy.estimates.keys() - {"dm"}
    assert not judged(policy, bandit(action / 20 - 1.5, action)).estimates["dm"]


def test_shuffled_transitions_have_no_episodes():
    log = tabular.play(0.5, 50, HORIZON, 0)
    with pytest.raises(canter.DataError, match="do not follow one another"):
        canter.ope(
            tabular.policy(UP), {n: x for n, x in log.items() if n not in ("episode", "step")}
        )


@pytest.mark.slow
def test_an_untried_action_is_found_beyond_the_first_states():
    """Most of the policy's episodes climb to the fourth state, where the log never goes up."""
    found = judged(tabular.policy(1.0), tabular.play([0.5, 0.5, 0.5, 0, 0], 3000, HORIZON, 0))
    assert not any(found.estimates.values()) and found.coverage < 0.5
