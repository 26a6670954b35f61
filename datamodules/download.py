"""Download a benchmark into the user's cache. Its directory is created only after its contents are verified."""

import shutil
import textwrap
import zipfile
from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path

import pooch
import requests
import tenacity
from filelock import FileLock
from huggingface_hub import HfApi, RepoFile
from huggingface_hub.errors import HfHubHTTPError

from dci_lightning.utils.errors import UserError, require
from dci_lightning.utils.files import get_cache_directory, guard_cache_write

MAX_EXTRACTED_BYTES = 20 * 2**30
MAX_ATTEMPTS = 5
MAX_RETRY_AFTER_SECONDS = 120
RETRIED_STATUS_CODES = (408, 429, 500, 502, 503, 504)
MAX_CAUSE_LENGTH = 500


def get_or_download_directory(name: str, address: str, download: Callable[[Path], None]) -> Path:
    """Return the cache directory of a data set, downloading it on first use.

    Args:
        name: The name of the directory.
        address: The data set's web page, shown if the download fails.
        download: Downloads into a staging directory and verifies it. Verified files are kept for the next attempt.
    """
    directory = get_cache_directory() / "data" / name
    if directory.exists():
        return directory
    staging_directory = directory.with_name(f"{name}.partial")
    with guard_cache_write(), FileLock(directory.with_name(f"{name}.lock")):
        if not directory.exists():
            staging_directory.mkdir(exist_ok=True)
            try:
                download(staging_directory)
            except Exception as error:
                raise UserError(
                    f"{name} could not be downloaded: {_format_cause(error)}\n"
                    f"Try again, or download it from {address} into {directory}, or set --data.root to a copy."
                ) from None
            staging_directory.rename(directory)
    return directory


def _format_cause(error: BaseException) -> str:
    """The Hub client wraps HTTP and connection errors in a generic one, whose `__cause__` has the details."""
    return textwrap.shorten(str(error.__cause__ or error), MAX_CAUSE_LENGTH) or type(error).__name__


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, requests.HTTPError | HfHubHTTPError):
        return error.response is not None and error.response.status_code in RETRIED_STATUS_CODES
    return isinstance(error, requests.ConnectionError | requests.Timeout | requests.exceptions.ChunkedEncodingError)


def _compute_retry_delay(state: tenacity.RetryCallState) -> float:
    response = getattr(state.outcome and state.outcome.exception(), "response", None)
    retry_after = "" if response is None else response.headers.get("Retry-After", "")
    return min(int(retry_after), MAX_RETRY_AFTER_SECONDS) if retry_after.isdecimal() else 2**state.attempt_number / 4


_retry_transient_errors = tenacity.retry(
    retry=tenacity.retry_if_exception(_is_transient),
    wait=_compute_retry_delay,
    stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
    reraise=True,
)


@_retry_transient_errors
def download_file(url: str, path: Path, sha256: str | None = None) -> Path:
    """Download `url` to `path`. An existing file is reused only if it matches `sha256`."""
    if sha256 is None:
        path.unlink(missing_ok=True)
    pooch.get_logger().setLevel("WARNING")
    pooch.retrieve(url, sha256, fname=path.name, path=path.parent, progressbar=True)
    return path


def download_hub_files(endpoint: str, repository: str, patterns: list[str], directory: Path) -> None:
    """Download the files of a data set repository that match `patterns`, with the user's Hugging Face token."""
    api = HfApi(endpoint)
    # The client retries listings and HEAD requests, but not a 5xx response to the GET of a file.
    download = _retry_transient_errors(api.hf_hub_download)
    for file in api.list_repo_tree(repository, repo_type="dataset", recursive=True):
        if isinstance(file, RepoFile) and any(fnmatch(file.path, pattern) for pattern in patterns):
            path = _resolve_within(directory, file.path)
            download(repository, file.path, repo_type="dataset", local_dir=directory)
            # The client verifies only the size.
            if file.lfs and (sha256 := pooch.file_hash(str(path))) != file.lfs.sha256:
                path.unlink()
                raise UserError(f"{file.path} has SHA256 {sha256}, but the Hub lists {file.lfs.sha256}")
    shutil.rmtree(directory / ".cache", ignore_errors=True)


def extract_archive(archive: Path, directory: Path) -> None:
    with zipfile.ZipFile(archive) as members:
        for name in members.namelist():
            _resolve_within(directory, name)
        size = sum(member.file_size for member in members.infolist())
        require(size <= MAX_EXTRACTED_BYTES, f"{archive.name} extracts to over {MAX_EXTRACTED_BYTES:,} bytes")
        members.extractall(directory)
    shutil.rmtree(directory / "__MACOSX", ignore_errors=True)
    archive.unlink()


def _resolve_within(directory: Path, name: str) -> Path:
    require((directory / name).resolve().is_relative_to(directory.resolve()), f"{name!r} points outside {directory}")
    return directory / name
