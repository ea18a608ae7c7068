"""The ``daskkm`` command. Flags are only collected here, and ``daskkm.job`` validates them.

Everything but click is imported inside the commands, so that ``--help`` is instant.
"""

from __future__ import annotations

import sys

import click

from daskkm.cli import clustering, curation, tools
from daskkm.cli.base import fail
from daskkm.errors import ClusterError, InputError


@click.group(
    commands=[*clustering.COMMANDS, *curation.COMMANDS, *tools.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="daskkm", prog_name="daskkm")
def cli() -> None:
    """Exact k-means for data too big for memory, on GPUs or CPUs.

    Exit status: 0 done, 2 bad input or usage, 1 anything else.
    """


def main(arguments: list[str] | None = None) -> None:
    try:
        cli.main(arguments, prog_name="daskkm", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.UsageError as error:
        fail(2, error.format_message())
    except InputError as error:
        fail(2, error)
    except (ClusterError, OSError, MemoryError) as error:
        fail(1, str(error) or type(error).__name__, error)
