"""The docs' code blocks, and a shell to type them into."""

import os
import subprocess
import sys
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text("utf-8"))


def blocks(page):
    """Each code block's language and text, in order."""
    return [(token.info, token.content) for token in tokens(page) if token.type == "fence"]


def block(page, language, holding):
    [found] = [text for kind, text in blocks(page) if kind == language and holding in text]
    return found


def typed(lines, folder, **options):
    """What the lines print. They must succeed."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path}
    done = subprocess.run(["bash", "-ec", lines], cwd=folder, env=env, check=False, stdout=subprocess.PIPE, **options)
    assert done.returncode == 0, f"{lines}\n{done.stdout.decode()}"
    return done.stdout
