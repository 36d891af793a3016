"""Run the scripts in the manuals of SB3 and sb3-contrib, with only imports and step counts changed.

Give the folders of their source. A script is a block of Python that imports one of the two. One
that fails is also tried with its own imports, since some fail there too.
"""

import argparse
import ast
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from jobs import run_all, table

THEIRS = ("stable_baselines3", "sb3_contrib")
SERVICES = ("wandb", "huggingface", "mlflow")  # scripts that use these are not run
STEPS, PERIOD, LOOPS = 256, 100, 20
HEADLESS = {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "MPLBACKEND": "agg"}


def blocks(page):
    found = re.finditer(r"^( *)```python\n(.*?)^\1```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [textwrap.dedent(each[2]) for each in found]


def imports(text, packages):
    return bool(re.search(rf"^\s*(from|import) ({'|'.join(packages)})", text, re.MULTILINE))


def moved(text):
    """The one change that the migration guide asks for."""
    return re.sub(rf"\b(from|import) ({'|'.join(THEIRS)})[\w.]*", r"\1 rollwright.sb3", text)


class Shorter(ast.NodeTransformer):
    def __init__(self, text):
        self.asserts_a_score = re.search(r"evaluate_policy\(.*reward_threshold", text)

    def visit_Call(self, node):
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if name == "learn" and node.args and not self.asserts_a_score:
            node.args[0] = ast.Constant(STEPS)
        if name == "range" and getattr(node.args[0], "value", 0) > LOOPS:
            node.args[0] = ast.Constant(LOOPS)
        for keyword in node.keywords:
            if keyword.arg == "total_timesteps":
                keyword.value = ast.Constant(STEPS)
            elif re.fullmatch(r"(save|eval|check|render)_freq|n_steps", keyword.arg or ""):
                keyword.value = ast.Constant(PERIOD)
        return self.generic_visit(node)

    def visit_While(self, node):
        loop = ast.parse(f"for _ in range({LOOPS}): pass").body[0]
        loop.body = self.generic_visit(node).body
        return loop


def failure(text, python):
    """The last line of the script's error, or None if it runs."""
    try:
        text = ast.unparse(ast.fix_missing_locations(Shorter(text).visit(ast.parse(text))))
    except SyntaxError as error:
        return f"SyntaxError: {error.msg}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "script.py").write_text(text.replace("'/tmp/", f"'{folder}/"))
        done = subprocess.run(
            [python, "script.py"],
            cwd=folder,
            env=os.environ | HEADLESS,
            capture_output=True,
            text=True,
            check=False,
        )
    errors = re.findall(r"^[\w.]*(?:Error|Exception|Env)\b.*", done.stderr, re.MULTILINE)
    return (errors or [f"exit code {done.returncode}"])[-1] if done.returncode else None


class Runner:
    def __init__(self, pages, without_torch):
        self.pages, self.without_torch = pages, without_torch

    def __call__(self, page, index):
        """Our failure and theirs. A block that lacks a name goes on from its page's first."""
        texts = blocks(self.pages[page])
        for text in (texts[index], texts[0] + texts[index]):
            python = sys.executable if imports(text, ["torch"]) else self.without_torch
            ours = failure(moved(text), python)
            if not (index and (ours or "").startswith("NameError")):
                break
        return ours, ours and failure(text, sys.executable)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", type=Path)
    parser.add_argument("--without-torch", default=sys.executable, help="a Python that lacks it")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/manuals"))
    options = parser.parse_args()
    pages = {
        f"{number}.{page.parent.name}.{page.stem}": page
        for number, source in enumerate(options.sources)
        for page in sorted([source / "README.md", *source.glob("docs/*/*.md")])
        if page.stem != "changelog"
    }
    scripts = {
        (name, index): text
        for name, page in pages.items()
        for index, text in enumerate(blocks(page))
        if imports(text, THEIRS)
    }
    offline = [job for job, text in scripts.items() if not imports(text, SERVICES)]
    found = run_all(Runner(pages, options.without_torch), offline, options.out)
    ran = [job for job in offline if found[job][0] is None]
    with_torch = sum(imports(scripts[job], ["torch"]) for job in ran)
    print(f"{len(scripts)} scripts, of which {len(offline)} need no service.")
    print(f"{len(ran)} run, of which {with_torch} import PyTorch.")
    failed = ((*job, ours, theirs or "runs") for job, (ours, theirs) in found.items() if ours)
    table("Page | Block | Here | With SB3", failed)


if __name__ == "__main__":
    main()
