"""For MkDocs: brings the README, CONTRIBUTING and the notebooks into the site, and mends their links."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PAGES = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "CHANGELOG.md": "changelog.md",
}


def on_files(files: Files, config: Any) -> Files:
    for source, page in PAGES.items():
        text = (ROOT / source).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    for notebook in (ROOT / "notebooks").glob("*.ipynb"):
        files.append(
            File.generated(config, f"notebooks/{notebook.name}", abs_src_path=str(notebook))
        )
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    for source, page in PAGES.items():
        markdown = markdown.replace(f"](../{source}", f"]({page}").replace(
            f"]({source}", f"]({page}"
        )
    return markdown.replace("](../notebooks/", "](notebooks/")
