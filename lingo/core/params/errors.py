"""Errors about params. Each is also the built-in error that Lingvo's users catch."""

from lingo.errors import UserError


class ParamsError(UserError):
    """A param is unset, unsupported or at odds with another."""


class ParamNameError(ParamsError, AttributeError):
    """No param has that name, or one has it already."""


class ParamTypeError(ParamsError, TypeError):
    """A value does not fit its param, or the params are frozen."""
