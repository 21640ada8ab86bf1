"""MkDocs hooks that make the site's first page from the README, and its reference from the code."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files
from pygments.formatters import HtmlFormatter

import torch_mlu_cross
from torch_mlu_cross import bangpy_sim, cli, factor, tensor_orch

ROOT = Path(__file__).parents[1]
# Users get these from the package, and have no need to import them.
RECEIVED = {factor: ["result.Rejected"], tensor_orch: ["logical.dry_run.Miss"]}
WRAPPED_TABLES = (
    ".rst-content table.docutils td, .rst-content table.docutils th {white-space: normal}"
)
REFERENCE = {
    "op": ("The op", [torch_mlu_cross, bangpy_sim]),
    "factor": ("factor", [factor]),
    "tensor_orch": ("tensor_orch", [tensor_orch]),
}


def on_files(files: Files, config: Any) -> Files:
    readme = (ROOT / "README.md").read_text("utf-8")
    pages = {
        "index.md": readme.replace("](docs/", "]("),
        "LICENSE": (ROOT / "LICENSE").read_text("utf-8"),
        "site.css": HtmlFormatter().get_style_defs(".highlight") + WRAPPED_TABLES,
        "reference/commands.md": "\n\n".join(commands()),
    }
    for name, (title, modules) in REFERENCE.items():
        sections = (section for module in modules for section in names_of(module))
        pages[f"reference/{name}.md"] = "\n\n".join([f"# {title}: every name", *sections])
    for path, text in pages.items():
        files.append(File.generated(config, path, content=text))
    return files


def names_of(module: ModuleType) -> Iterator[str]:
    yield (module.__doc__ or "").partition("\n")[0]
    for name in [*sorted(module.__all__, key=str.lower), *RECEIVED.get(module, [])]:
        yield f"::: {module.__name__}.{name}"


def commands() -> Iterator[str]:
    yield "# The command: every option"
    for name, module in cli.COMMANDS.items():
        parser = argparse.ArgumentParser(f"torch-mlu-cross {name}", description=module.__doc__)
        module.add_arguments(parser)
        yield f"## {name}\n\n```text\n{parser.format_help()}```"


def on_post_build(config: Any) -> None:
    """Each pinned name has an entry. A member may instead be described in that of its class."""
    pages = Path(config.site_dir, "reference").glob("*.html")
    html = "".join(page.read_text("utf-8") for page in pages)
    entries = dict(re.findall(r'<h2 id="([\w.]+)"(.*?)(?=<h2 |<footer)', html, re.DOTALL))
    pinned = (ROOT / "tests" / "public_names.txt").read_text("utf-8")
    missing = []
    for module, name, member in re.findall(
        r"^(\w+)\.(\w+)(?:\.([^\W_]\w*))?(?![.\w])", pinned, re.M
    ):
        prefix = "" if module == torch_mlu_cross.__name__ else f"{torch_mlu_cross.__name__}."
        entry = entries.get(f"{prefix}{module}.{name}")
        if entry is None or not re.search(rf"\b{member}\b", entry):
            missing.append(f"{module}.{name}.{member}".rstrip("."))
    if missing:
        raise PluginError(
            f"these are public, but no docstring describes them: {', '.join(missing)}"
        )
