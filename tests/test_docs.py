"""The code in the README and the pages runs as it is written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import canter
from canter.catalogue import ADDONS, METHODS
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


def shell(script, **options):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "PYTHONPATH": ""}
    done = subprocess.run(
        ["bash", "-ec", script], env=env, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("page", [p for p in PAGES if "```" in p.read_text()], ids=lambda p: p.name)
def test_the_code_runs(page):
    """A block with a title is a file. A page's other Python blocks are one script."""
    script = ""
    for language, title, code in BLOCK.findall(page.read_text()):
        if title:
            Path(title).write_text(code)
        elif language == "python":
            script += code
        elif "pip install" not in code:  # those are run below
            shell(code)
    Path("page.py").write_text(script)
    shell("python page.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / file if file else page).read_text(errors="replace")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [
            h.lower().replace(",", "").replace(" ", "-") for h in headings
        ]


@pytest.mark.parametrize("name", [*METHODS, "her"])
def test_each_method_has_a_page_that_covers_its_settings(name):
    pages = {
        "ddpg": ["td3"],
        "td3bc": ["td3bc", "td3"],
        "rainbow": ["rainbow", "dqn"],
        "apex": ["apex", "dqn"],
        "mbpo": ["mbpo", "sac"],
        "a3c": ["a3c", "a2c"],
    }.get(name, [name])
    files = [ROOT / "docs/methods.md", *(ROOT / f"docs/methods/{page}.md" for page in pages)]
    text = "".join(file.read_text() for file in files)
    assert not [one for one in (METHODS | ADDONS)[name].hints() if f"`{one}`" not in text]


@pytest.mark.parametrize(
    ("page", "names"),
    [("curiosity", "rnd forward disagreement vdm ex2 ficm"), ("worlds", "predict encoded")],
)
def test_add_ons_that_learn_have_their_settings_covered(page, names):
    text = (ROOT / f"docs/{page}.md").read_text()
    settings = {one for name in names.split() for one in ADDONS[name].hints()} - {"warmup", "run"}
    assert not [one for one in settings if f"`{one}`" not in text]


def test_the_type_stub_lists_the_public_names():
    stub = (Path(canter.__file__).parent / "__init__.pyi").read_text()
    assert set(re.findall(r"as ([A-Za-z]\w+)", stub)) == set(canter.__all__)
    assert all(getattr(canter, name) for name in canter.__all__)


@pytest.mark.slow
def test_the_readmes_first_command_works_in_a_fresh_clone():
    install = BLOCK.search((ROOT / "README.md").read_text())[3]
    shell(f"git clone --quiet '{ROOT}' clone")
    scored = shell(f"{install}\ncanter eval runs/* --backend gymnasium", cwd="clone")
    assert float(re.search(r"Mean return (\S+)", scored)[1]) >= 475


@pytest.mark.slow
def test_it_installs_from_a_git_url():
    listed = shell(
        f"python -m venv v; v/bin/pip install -q 'git+file://{ROOT}'; v/bin/canter list ppo"
    )
    assert "Preset for CartPole-v1" in listed
