"""A reader who searches for a class's name finds one class."""

import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_two_classes_share_a_name():
    places = defaultdict(list)
    for path in (*ROOT.glob("client/**/*.py"), *ROOT.glob("server/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(f"{path.relative_to(ROOT)}:{node.lineno}")
    assert {"Tensor", "Registry"} <= places.keys()
    assert {name: found for name, found in places.items() if len(found) > 1} == {}
