"""The examples, and the Python blocks of the manual, run as they stand."""

import inspect
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import tensorhold as th
from tests import needs
from tests.cluster import etcd

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# The one that needs a Ray cluster runs in tests/cluster.
EXAMPLES = sorted(set(ROOT.glob("examples/*.py")) - {ROOT / "examples/ray_actors_follow.py"})


def program_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


def cases(path, program, marks):
    """On a machine with no GPU and, if the program would use one, on a machine with one."""
    yield pytest.param(path, "cpu", id=f"cpu-{path.stem}", marks=marks)
    if re.search(r'embedded\((?!device="cpu")|cuda|cupy', program):
        yield pytest.param(path, "cuda:0", id=f"cuda:0-{path.stem}", marks=[*marks, pytest.mark.gpu])


def cases_of_page(page):
    program = program_of(page)
    is_slow = page.parent.name == "guides" or "import torch" in program
    return cases(page, program, [pytest.mark.slow] * is_slow + [pytest.mark.cluster] * ("ETCD" in program))


@pytest.fixture
def machine(request):
    """The environment of a machine without a GPU, or with one, which an embedded server then takes by itself."""
    return os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if needs.device(request.param) == "cpu" else {})


def run(script, folder, machine):
    source = script.read_text()
    for module in ("torch", "transformers", "fastapi", "uvicorn", "httpx"):
        if re.search(rf'import {module}|from {module}|"{module}"', source):
            needs.module(module)
    if "allow_kernels" in source:
        needs.device("opencl:0")
    for model in re.findall(r'"((?:distilbert|timm)/[\w.]+)"', source):
        needs.model_file(model)
    with ExitStack() as stack:
        if "ETCD" in source:
            needs.require(not etcd.missing(), etcd.missing())
            needs.module("aetcd")
            needs.module("dask")
            machine = machine | {"ETCD": stack.enter_context(etcd.Etcd()).url("manual")}
        result = subprocess.run([sys.executable, script], cwd=folder, env=machine, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("script", "machine"),
    [case for script in EXAMPLES for case in cases(script, script.read_text(), [pytest.mark.slow])],
    indirect=["machine"],
)
def test_an_example_runs(script, tmp_path, machine):
    run(script, tmp_path, machine)


@pytest.mark.parametrize(
    ("page", "machine"),
    [case for page in PAGES if program_of(page) for case in cases_of_page(page)],
    indirect=["machine"],
)
def test_a_pages_python_runs_from_top_to_bottom(page, tmp_path, machine):
    script = tmp_path / "page.py"
    script.write_text(program_of(page))
    run(script, tmp_path, machine)


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "tests/cuda_emulator/README.md"], ids=lambda path: path.stem
)
def test_a_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_public_name_has_a_docstring():
    things = {name: getattr(th, name) for name in th.__all__}
    for name, kind in list(things.items()):
        members = inspect.getmembers(kind, lambda member: inspect.isfunction(member) or isinstance(member, property))
        things.update({f"{name}.{member}": value for member, value in members if not member.startswith("_")})
    assert [name for name, thing in things.items() if not thing.__doc__] == []
