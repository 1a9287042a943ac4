"""Every command and snippet of the manual, as it stands, in the order of its page."""

import contextlib
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tomllib

import pytest

from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*) ?(.*?)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


@pytest.fixture
def shell(tmp_path):
    """In a folder like a clone, with an installation's commands. What it leaves running ends with the test."""
    shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    shutil.copy(ROOT / "kernels.json", tmp_path)
    (tmp_path / "scripts").symlink_to(ROOT / "scripts")
    python, groups = shlex.quote(sys.executable), []
    prelude = f"""set -e
    python() {{ {python} "$@"; }}; tandem() {{ python -m runtime "$@"; }}; dask() {{ python -m dask "$@"; }}\n"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])

    def run(script):
        with (tmp_path / ".log").open("w+") as log:
            command = ["bash", "-c", prelude + script.replace("8786", port)]
            options = {"cwd": tmp_path, "env": environment, "stdout": log, "stderr": log, "start_new_session": True}
            groups.append(process := subprocess.Popen(command, **options))
            return process.wait(300), (tmp_path / ".log").read_text()

    yield run
    for process in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.stem)
def test_every_block(page, shell, tmp_path):
    for language, mark, text in BLOCK.findall(page.read_text()):
        if title := re.fullmatch(r'title="(.+)"', mark):
            (path := tmp_path / title[1]).parent.mkdir(exist_ok=True)
            path.write_text(text)
            continue
        match language, mark:
            case "python", "":
                (tmp_path / "snippet.py").write_text(text)
                status, output = shell("python snippet.py")
            case "sh", "" | "fails":
                status, output = shell(text)
            case "sh", "slow":
                status, output = shell(f"{text.strip()} --help")
            case ("sh", "install") | ("text", ""):
                continue
            case _:
                pytest.fail(f"nothing runs this block: {text}")
        assert status == (2 if mark == "fails" else 0) and "Traceback" not in output, f"{text}\n{output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_no_block_is_hidden_and_every_link_leads_somewhere(page):
    prose = BLOCK.sub("", page.read_text())
    assert "\n\n    " not in prose and "```" not in prose
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        headings = re.findall(r"^#+ (.*)", (page.parent / file if file else page).read_text(), re.MULTILINE)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_packages_to_install_by_hand_are_the_dependencies():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    listed = re.search(r"pip install (.*) &&", (ROOT / "docs/devices.md").read_text())[1]
    assert re.findall(r"[a-z]\w+", listed) == [re.match(r"\w+", each)[0] for each in declared if ";" not in each]
