"""The messages that docs/troubleshooting.md quotes are the ones that the code gives."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def strings_of(source):
    """All but its docstrings."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    return [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]


def test_every_quoted_message_is_in_the_source():
    blocks = (ROOT / "docs/troubleshooting.md").read_text().split("\n\n")
    rows = [row for block in blocks if block.startswith("| The message has |") for row in block.splitlines()]
    missing = {words for row in rows for words in re.findall("`(.+?)`", row.split("|")[1])}
    assert len(missing) > 20
    for file in [*ROOT.glob("client/**/*.py"), *ROOT.glob("server/**/*.py")]:
        source = file.read_text()
        if any(words[:12] in source for words in missing):  # parsing every file would take a second or two
            strings = "\n".join(strings_of(source))
            missing = {words for words in missing if words not in strings}
    assert missing == set()
