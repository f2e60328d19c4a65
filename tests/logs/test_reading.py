"""Every format gives the same steps, and a bad file is refused by its cause."""

import gzip
import json
import pickle
from pathlib import Path

import h5py
import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from hypothesis import given, settings
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

import canter
from canter import DataError, read_log
from canter.replay.dataset import OPEN

FRAMES = np.float32([[0.5, 1], [1.5, -2], [2.25, 3], [1234.5, 0.125]])
EPISODE = {
    "obs": FRAMES[:3],
    "action": np.array([0, 2, 1]),
    "reward": np.float32([1, -0.5, 1500.25]),
    "terminated": np.array([False, False, True]),
    "truncated": np.zeros(3, bool),
    "next_obs": FRAMES[1:],
}
CLEAN = """episode,step,obs_0,obs_1,action,reward,terminated,truncated,next_obs_0,next_obs_1
7,0,0.5,1,0,1,false,false,1.5,-2
7,1,1.5,-2,2,-0.5,false,false,2.25,3
7,2,2.25,3,1,1500.25,true,false,1234.5,0.125
"""
HEADER, *ROWS = CLEAN.splitlines()


def written(text, name="log.csv"):
    Path(name).write_bytes(text.encode())
    return name


def assert_is_the_episode(log):
    steps = log.steps()
    for name, expected in EPISODE.items():
        np.testing.assert_array_equal(steps[name], expected, err_msg=name)
    assert steps["step"].tolist() == [0, 1, 2] and not steps["episode"].any()
    assert log.spec().actions.space == Discrete(3)


def as_table(columns):
    return pa.table({name: x.tolist() for name, x in columns.items()})


def as_minari(kind="hdf5", space=None, frames=FRAMES, **options):
    Path("set-v0").mkdir()
    spaces = space or Box(-np.inf, np.inf, (2,)), Discrete(3)
    storage = MinariStorage.new(
        Path("set-v0/data").absolute(), *spaces, data_format=kind, **options
    )
    flags = {"terminations": EPISODE["terminated"], "truncations": EPISODE["truncated"]}
    steps = {"actions": EPISODE["action"], "rewards": EPISODE["reward"], **flags}
    storage.update_episodes([EpisodeBuffer(observations=frames, **steps)])
    return "set-v0"


D4RL = "observations", "actions", "rewards", "terminals", "timeouts", "next_observations"


def as_hdf5(columns):
    with h5py.File("log.hdf5", "w") as file:
        for name, x in zip(D4RL, columns.values(), strict=False):
            file[name] = x
        file["metadata/algorithm"], file["infos/qpos"] = "SAC", np.zeros((3, 9))
    return "log.hdf5"


def saved(save, name):
    save(name)
    return name


FORMATS = {
    "csv": lambda: written(CLEAN),
    "tsv": lambda: written(CLEAN.replace(",", "\t"), "LOG.TSV"),
    "gzip": lambda: saved(lambda n: Path(n).write_bytes(gzip.compress(CLEAN.encode())), "a.csv.gz"),
    "jsonl": lambda: written("\n".join(map(json.dumps, as_table(EPISODE).to_pylist())), "a.jsonl"),
    "parquet": lambda: saved(lambda name: pq.write_table(as_table(EPISODE), name), "a.parquet"),
    "npz": lambda: saved(lambda name: np.savez_compressed(name, **EPISODE), "a.npz"),
    "npz by column": lambda: saved(
        lambda name: np.savez(name, **EPISODE | {"obs": np.asfortranarray(FRAMES[:3])}), "a.npz"
    ),
    "d4rl": lambda: as_hdf5(EPISODE),
    "minari hdf5": as_minari,
    "minari arrow": lambda: as_minari("arrow"),
    "minari parquet": lambda: as_minari("parquet"),
    "easyrl": lambda: written(
        "0.5,1\t0\t1\tFalse\t1.5,-2\n1.5,-2\t2\t-0.5\tFalse\t2.25,3\n"
        "2.25,3\t1\t1500.25\tTrue\t1234.5,0.125\n",
        "lines.txt",
    ),
    "arrays": lambda: EPISODE,
    "frame": lambda: as_table(EPISODE),
}


@pytest.mark.parametrize("kind", FORMATS)
def test_one_episode_is_the_same_in_every_format(kind):
    assert_is_the_episode(read_log(FORMATS[kind]()))


GERMAN = CLEAN.replace(",", ";").replace(".", ",").replace("false", "FALSCH")
AS_SAVED = {
    "semicolons and decimal commas": GERMAN.replace("true", "WAHR").replace("1500,", "1.500,"),
    "quoted decimal commas": "\n".join(
        ",".join(f'"{cell.replace(".", ",")}"' for cell in line.split(","))
        for line in CLEAN.splitlines()
    ),
    "thousands": CLEAN.replace("1500.25", '"1,500.25"'),
    "letter case": CLEAN.upper().replace("NEXT_OBS", "Next Obs"),
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "title rows": "Plant 4, week 12\n\nsep=,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,,,,,,,,\n  \n"),
    "spaces and a last separator": CLEAN.replace(",", " , ").replace("\n", ",\n"),
    "any order": "\n".join([HEADER, *reversed(ROWS)]),
    "counted from 1": CLEAN.replace("7,2", "a,3").replace("7,1", "a,2").replace("7,0", "a,1"),
    "times for steps": CLEAN.replace("\n7,", "\n7,2026-03-01 10:00:1").replace("10:00:1", "10:1"),
    "lists": "obs,action,reward,done,next_obs\n"
    '"[0.5, 1]",0,1,no,[1.5 -2. ]\n"(1.5, -2)",2,-0.5,0.0,"2.25,3"\n'
    '[2.25; 3],1,1500.25,Yes,"[1234.5,0.125]"',
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_files_as_people_save_them_give_the_clean_result(form):
    assert_is_the_episode(read_log(written(AS_SAVED[form])))


def test_names_and_paths_stay_text():
    odd = "x'); drop table rows; -- \"$1"
    quoted = '"' + odd.replace('"', '""') + '"'
    written(CLEAN.replace("1500.25", "9"), "lo'g1.csv")  # which the next name matches as a pattern
    name = written(
        CLEAN.replace("reward", quoted).replace(",obs_", ",price, EUR "[:6]), "lo'g[1].csv"
    )
    columns = {"reward": odd, "obs": ["PRICE0", "price1"]}
    assert_is_the_episode(read_log(name, columns))
    table = as_table({odd if n == "reward" else n: x for n, x in EPISODE.items()})
    Path("reward=1").mkdir()
    pq.write_table(table, "reward=1/*.parquet")
    written("\n".join(map(json.dumps, table.to_pylist())), "?.jsonl")
    for name in ("reward=1/*.parquet", "reward=1", "?.jsonl"):
        assert_is_the_episode(read_log(name, {"reward": odd}))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (CLEAN.replace("-0.5", "n/a"), r"row 3, column 'reward' holds 'n/a'"),
        (
            "Title\n\n" + CLEAN.replace("\n7,2,2.25,3", "\n\n7,2,2.25,"),
            "row 7, column 'obs_1' is empty",
        ),
        (CLEAN.replace("-0.5", "1e39"), "row 3, column 'reward' holds '1e39'"),
        (CLEAN.replace("true", "2"), "row 4, column 'terminated' holds '2', where true or false"),
        (CLEAN.replace("1234.5", ""), "row 4, column 'next_obs_0' is empty"),
        (CLEAN.replace("7,1,", ",1,"), "row 3, column 'episode' is empty"),
        (CLEAN.replace("7,1,", "7,2,"), "row 3 and row 4 are the same step"),
        (CLEAN.replace("-0.5", "-0,5"), "row 3 has more cells than the header"),
        (CLEAN.replace("reward", "profit"), "no column for reward.*'profit'.*--column reward=NAME"),
        (CLEAN.replace("episode", "session"), "no column for episode"),
        (CLEAN.replace("truncated", "Reward"), "'Reward' twice"),
        (CLEAN.replace(",obs_1", ",obs_2"), "elements 0 to 2 of obs, but not 1"),
        ('obs,action,reward,done\n1,0,"1,234",1', "column 'reward' holds '1,234'"),
        ('obs,action,reward,done\n"3,4",0,1,1', "may be one number or two"),
        ("obs,action,reward,done\n[1 2],0,1,0\n[1 2],0,1,0\n[1],0,1,1", "row 4.*a list of 2"),
        ("obs,action,reward,done,action_prob\n1,0,1,1,0", "'action_prob' holds '0'"),
        ("obs,action,reward,done,action_prob\n1,0,1,1,", "'action_prob' is empty"),
        ("1,2\t0\tn/a\t0\t3,4\n3,4\t0\t1\t1\t5,6", "row 1, column 'reward' holds 'n/a'"),
        ("episode\tobs\taction\tprofit\tdone\n1\t2\t0\t1\t1", "no column for reward"),
        (HEADER, "has no rows"),
        ("\n", "is empty"),
    ],
)
def test_a_bad_table_is_refused_by_row_and_column(text, said):
    with pytest.raises(DataError, match=said):
        read_log(written(text))


def test_bad_cells_are_found_in_other_formats():
    rows = as_table(EPISODE).to_pylist()
    rows[2]["obs"] = [1, "high"]
    with pytest.raises(DataError, match=r"row 5, column 'obs' holds '\[1,\"high\"\]'"):
        read_log(written("\n\n".join(map(json.dumps, rows)), "a.jsonl"))
    rows[2]["obs"] = [1, None]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    with pytest.raises(DataError, match="row 3, column 'obs'"):
        read_log("a.parquet")
    with pytest.raises(DataError, match=r"row 1 \(from 0\), column 'rewards' holds 'nan'"):
        read_log(as_hdf5(EPISODE | {"reward": np.array([0, np.nan, 1])}))
    with pytest.raises(DataError, match=r"'action' has the shape \(2,\)"):
        read_log(EPISODE | {"action": [0, 1]})


@pytest.mark.parametrize("kind", ["parquet", "npz", "d4rl", "gzip", "jsonl"])
def test_a_file_that_is_cut_off_is_refused(kind):
    path = Path(FORMATS[kind]())
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DataError, match="cannot be read as"):
        read_log(path)


class Trap:
    def __reduce__(self):
        return Path("sprung").touch, ()


def test_no_file_runs_code():
    np.savez("a.npz", **EPISODE | {"reward": np.array([Trap()] * 3)})
    np.savez("b.npz", **EPISODE | {"episode": np.array([Trap()] * 3)})
    Path("c.pkl").write_bytes(pickle.dumps(Trap()))
    Path("trap.py").write_text("open('sprung', 'w')")
    about = Path(as_minari(), "data/metadata.json")
    stored = json.loads(about.read_text())
    del stored["action_space"]
    named = json.dumps({"id": "Trap-v0", "entry_point": "trap:make", "additional_wrappers": []})
    about.write_text(json.dumps(stored | {"env_spec": named}))
    for name in ("a.npz", "b.npz", "c.pkl", "set-v0"):
        with pytest.raises(DataError):
            read_log(name)
    assert not Path("sprung").exists()
    np.savez("d.npz", infos=np.array([Trap()] * 3), **EPISODE)
    assert_is_the_episode(read_log("d.npz"))


def test_jpeg_frames_are_decoded_and_flagged(monkeypatch):
    frames = np.full((4, 32, 32, 3), 100, np.uint8)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(Path.cwd()))
    name = as_minari(space=Box(0, 255, (32, 32, 3), np.uint8), frames=frames)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    log = read_log(name)  # by its id
    assert "JPEG" in str(log) and np.abs(log.steps()["obs"] - 100.0).max() <= 2


def test_a_timeout_with_no_successor_is_dropped_and_never_joined():
    columns = {
        "obs": np.arange(7.0)[:, None],
        "action": np.zeros(7),
        "reward": np.arange(7.0),
        "terminated": np.arange(7) == 4,
        "truncated": np.arange(7) == 2,
    }
    log = read_log(as_hdf5(columns))
    steps = log.dataset(log.spec()).transitions().read(0, 7)
    assert steps.reward.tolist() == [0, 1, 3, 4, 5]
    assert steps.first.tolist() == [True, False, True, False, True]
    assert steps.next_obs["obs"][~steps.terminated, 0].tolist() == [1, 2, 4, 6]
    counts = {
        name: log.facts[name] for name in ("terminated", "truncated", "unfinished", "dropped")
    }
    assert counts == {"terminated": 1, "truncated": 1, "unfinished": 1, "dropped": 2}
    assert "no next observation: 2" in str(log) and "'infos/qpos'" in str(log)


def test_arrays_of_time_and_environment_are_read_lane_by_lane():
    obs = np.arange(15.0).reshape(5, 3, 1)
    arrays = {"obs": obs, "actions": np.zeros((5, 3)), "rewards": obs[..., 0], "next_obs": obs + 3}
    np.savez("a.npz", dones=obs[..., 0] == 4, **arrays)
    steps = read_log("a.npz").steps()
    assert steps["reward"].tolist() == obs[..., 0].T.ravel().tolist()
    assert steps["episode"].tolist() == [0] * 5 + [1] * 2 + [2] * 3 + [3] * 5
    with pytest.raises(DataError, match="an episode in each row"):
        read_log(arrays | {"dones": obs[..., 0] % 3 == 2})


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(1, 6), st.sampled_from("TXU")), min_size=1, max_size=12),
    st.randoms(use_true_random=False),
    st.booleans(),
    st.sampled_from([2e-6, 1e-5, 0.25]),
)
def test_rows_in_any_order_and_any_chunks_give_the_same_episodes(ends, random, successors, memory):
    rows = [
        {"episode": f"run {e}", "step": t, "obs": [e, t], "action": t % 2, "reward": e + t / 8}
        | {"terminated": (t + 1, end) == (n, "T"), "truncated": (t + 1, end) == (n, "X")}
        | ({"next_obs": [e, t + 1]} if successors else {})
        for e, (n, end) in enumerate(ends)
        for t in range(n)
    ]
    shuffled = random.sample(rows, len(rows))
    log = read_log({name: [row[name] for row in shuffled] for name in rows[0]}, data_memory=memory)
    steps = log.dataset(log.spec()).read(0, len(rows))
    assert steps.obs["obs"].tolist() == [row["obs"] for row in rows]
    assert np.column_stack([steps.extras["episode"], steps.extras["time"]]).tolist() == [
        row["obs"] for row in rows
    ]
    assert steps.first.tolist() == [row["step"] == 0 for row in rows]
    known = ~steps.extras[OPEN] & ~steps.terminated
    assert (steps.next_obs["obs"] - steps.obs["obs"] == [0, 1])[known].all()
    assert log.facts["dropped"] == (not successors) * sum(end != "T" for _, end in ends)


def test_nothing_is_joined_across_missing_steps():
    step = np.array([0, 1, 2, 5, 6, 0, 1, 3, 4])
    columns = {"episode": [1] * 5 + [2] * 2 + [3] * 2, "step": step, "obs": step / 2}
    log = read_log(columns | {"action": 0 * step, "reward": step, "done": 0 * step})
    steps = log.dataset(log.spec()).read(0, 9)
    assert np.flatnonzero(steps.first).tolist() == [0, 3, 5, 7]
    assert steps.extras["time"].tolist() == step.tolist()
    assert log.facts["episodes"] == 3 and "joined: 2" in str(log)


PARTS = """obs.pos_0,obs.pos_1,obs.fuel,action_mask,action.gear,action.turn,reward,done
0.5,1,3,"[1, 0, 1]",2,-0.25,1,0
1.5,2,2,"[True, True, False]",0,0.75,1,1
"""


def test_dict_observations_masks_and_mixed_actions():
    nested = {
        "obs": [{"pos": [0.5, 1], "fuel": 3}, {"pos": [1.5, 2], "fuel": 2}],
        "action_mask": [[True, False, True], [True, True, False]],
        "action": [{"gear": 2, "turn": -0.25}, {"gear": 0, "turn": 0.75}],
        "reward": [1, 1],
        "terminated": [False, True],
    }
    pq.write_table(table := pa.table(nested), "a.parquet")
    written("\n".join(map(json.dumps, table.to_pylist())), "a.jsonl")
    logs = [read_log(name) for name in (written(PARTS), "a.parquet", "a.jsonl")]
    numbers = {"fuel": Box(-np.inf, np.inf, (1,)), "pos": Box(-np.inf, np.inf, (2,))}
    for log in logs:
        assert log.spec().obs.space == Dict(numbers | {"action_mask": MultiBinary(3)})
        assert log.spec().actions.space == Dict(gear=Discrete(3), turn=Box(-0.25, 0.75))
        jax.tree.map(np.testing.assert_array_equal, log.steps(), logs[0].steps())
    assert logs[0].steps()["next_obs"]["action_mask"].tolist() == [[1, 1, 0], [1, 1, 1]]
    log = read_log(written(PARTS.replace("True, True", "False, True")))
    with pytest.raises(DataError, match=r"row 3, column 'action\.gear'.*the mask allows"):
        log.dataset(log.spec())


@pytest.mark.parametrize(
    ("actions", "span", "space"),
    [
        ([1, 3], None, Discrete(3, start=1)),
        ([[0, 5], [1, 7]], None, MultiDiscrete([2, 3], start=[0, 5])),
        ([[0, 0.5], [1, 2]], None, Box(np.float32([0, 0.5]), np.float32([1, 2]))),
        ([-2, 2], (-3, 3), Box(-3, 3)),
    ],
)
def test_the_action_space_comes_from_the_values(actions, span, space):
    log = read_log({"obs": [0, 4], "action": actions, "reward": [0, 0], "done": [0, 1]})
    assert (log.spec(span).actions.space, log.spec().obs.space) == (space, Discrete(5))


@pytest.mark.parametrize(
    ("observations", "actions", "said"),
    [
        (Box(0, 1, (3,)), Discrete(3), r"obs has the shape \(2,\), but the task needs \(3,\)"),
        (Box(0, 1, (2,)), Discrete(2), r"row 3, column 'action' holds '2'.*Discrete\(2\)"),
        (Box(0, 1, (2,)), Box(0, 1.5), "row 3, column 'action' holds '2'"),
        (MultiDiscrete([9, 9]), Discrete(3), "row 2, column 'obs_0' holds '0.5'"),
        (Dict(pos=Box(0, 1, (2,))), Discrete(3), "--column obs.pos=NAME"),
    ],
)
def test_a_log_must_fit_an_environments_spaces(observations, actions, said):
    with pytest.raises(DataError, match=said):
        read_log(written(CLEAN)).dataset(canter.Spec(observations, actions))
