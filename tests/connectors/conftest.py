import pytest


@pytest.fixture(autouse=True)
def _in_an_empty_folder(working_directory):
    return working_directory
