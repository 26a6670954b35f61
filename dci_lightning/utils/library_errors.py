"""Report the libraries' loading errors as one UserError."""

from collections.abc import Iterator
from contextlib import contextmanager

from dci_lightning.utils.errors import UserError, get_first_line


def _describe_error(error: BaseException) -> str:
    """Each distinct message in the chain of causes: the Hub client reports an HTTP status only as a cause."""
    messages = [get_first_line(error)]
    while error.__cause__ is not None:
        error = error.__cause__
        messages.append(get_first_line(error))
    return "\nCaused by: ".join(dict.fromkeys(messages))


@contextmanager
def convert_errors(message: str, advice: str) -> Iterator[None]:
    """The HTTP, safetensors and configuration errors share no base class but Exception."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{message}: {_describe_error(error)}\n{advice}") from error
