"""What the tests of remote stores share."""

import traceback

import pytest

from tests.inputs.helpers import (
    table,
)

X = table()


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def whole_story(refusal):
    return "".join(traceback.format_exception(refusal.value))
