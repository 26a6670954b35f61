"""MkDocs hooks that add the repository's top-level pages to the site. Links stay written as GitHub resolves them."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

# From a file in the repository's root to its page in the site.
ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    root_directory = Path(config.config_file_path).parent
    for file_name, page_name in ROOT_PAGES.items():
        markdown = (root_directory / file_name).read_text(encoding="utf-8")
        files.append(File.generated(config, page_name, content=markdown.replace("](docs/", "](")))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    for file_name, page_name in ROOT_PAGES.items():
        markdown = markdown.replace(f"](../{file_name}", f"]({page_name}").replace(f"]({file_name}", f"]({page_name}")
    return markdown
