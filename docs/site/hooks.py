"""Adds the README and the notebooks to the site as it is built, so that neither is stored twice.

The sources link to one another by their paths in the repository, which is what a git host needs.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from nbconvert import MarkdownExporter

ROOT = Path(__file__).parents[2]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    contents = {"index.md": (ROOT / "README.md").read_bytes(), "LICENSE.txt": (ROOT / "LICENSE").read_bytes()}
    exporter = MarkdownExporter()
    for notebook in sorted((ROOT / "experiments").glob("*.ipynb")):
        text, resources = exporter.from_filename(str(notebook), {"unique_key": notebook.stem})
        written = {f"{notebook.stem}.md": text.encode()} | resources["outputs"]
        contents |= {f"notebooks/{name}": content for name, content in written.items()}
    for path, content in contents.items():
        files.append(File.generated(config, path, content=content))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Points links that leave `docs/`, or enter it, at the site's pages."""
    markdown = re.sub(
        r"\]\(((?:\.\./)*?)(?:\.\./)?experiments/(\w+)\.ipynb", r"](\1notebooks/\2.md", markdown
    )
    return markdown.replace("](docs/", "](").replace("](LICENSE)", "](LICENSE.txt)")
