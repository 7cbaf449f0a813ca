"""The errors that a user sees as a short message and an exit status, with no traceback."""


class FedgraphError(Exception):
    """An error whose message is written for the user.

    Attributes:
        status: The exit status of a command that ends with this error.
    """

    status = 1


class InputError(FedgraphError):
    """A mistake in the input or the settings. The message names the cause and the remedy."""

    status = 2


class RunError(FedgraphError):
    """A run that began and could not finish."""


def error_for(status: int, message: str) -> FedgraphError:
    """Rebuild an error that another process reported, from its exit `status` and its `message`."""
    return InputError(message) if status == InputError.status else RunError(message)
