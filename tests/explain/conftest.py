import pytest

from scripts import support_table
from tests.explain.asking import ask_all
from tests.explain.questions import IS_NEWEST, QUESTIONS


@pytest.fixture(scope="session")
def answers():
    return ask_all(QUESTIONS | (support_table.QUESTIONS if IS_NEWEST else {}))
