"""The `edgecdl` command. Each subcommand parses, calls the library and prints."""

import logging
import warnings

import click
from PIL.Image import DecompressionBombWarning

from edgecdl.cli import device, fleet, host, label, library, models, monitoring, rounds
from edgecdl_runtime.errors import EdgecdlError, MissingExtraError, first_line


class _Group(click.Group):
    """Turns the failures that a user can mend into one line and exit code 1."""

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except ModuleNotFoundError as error:
            raise click.ClickException(
                str(MissingExtraError(str(error.name), "host,cpu"))
            ) from None
        except BrokenPipeError:
            raise  # click ends quietly when the reader has gone
        except (EdgecdlError, OSError) as error:
            raise click.ClickException(first_line(error)) from None


@click.group(
    cls=_Group,
    commands=[
        *host.COMMANDS,
        *rounds.COMMANDS,
        *models.COMMANDS,
        *fleet.COMMANDS,
        *monitoring.COMMANDS,
        label.label,
        *library.COMMANDS,
        device.device,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="edgecdl")
def main() -> None:
    """Keep an image classifier accurate on cameras in the field.

    Start with: edgecdl demo
    """
    warnings.simplefilter("ignore", DecompressionBombWarning)  # the error that follows says it
    for log in map(logging.getLogger, ("edgecdl", "edgecdl_export", "edgecdl_runtime")):
        log.handlers = [logging.StreamHandler()]
        log.setLevel(logging.INFO)
