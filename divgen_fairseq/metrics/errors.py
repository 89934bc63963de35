"""Errors about a scoring option, whose flag differs between `divgen score` and fairseq's commands."""

import contextlib
from collections.abc import Iterator, Mapping

from divgen_fairseq.errors import InputError


class OptionError(InputError):
    """An invalid value of a scoring option. By default the message names the flag of `divgen score`.

    Args:
        option: The option's name, such as "tokenize" or "metrics".
        template: The message, for `str.format`. Its field `{flag}` is the option's flag.
        values: The values of the template's other fields.
    """

    def __init__(self, option: str, template: str, values: Mapping[str, object]) -> None:
        super().__init__(option, template, values)
        self.option, self.template, self.values = option, template, values
        self.flag = f"--{option.replace('_', '-')}"

    def __str__(self) -> str:
        return self.template.format(flag=self.flag, **self.values)


@contextlib.contextmanager
def rename_flags(**flags: str) -> Iterator[None]:
    """Make each `OptionError` raised in this context name the caller's flag.

    Args:
        **flags: The flag for each option, such as `tokenize="--eval-tokenize"`.
    """
    try:
        yield
    except OptionError as error:
        error.flag = flags.get(error.option, error.flag)
        raise
