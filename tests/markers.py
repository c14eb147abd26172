"""Applies the `service` marker to each test that depends on a server or another external program."""

import pytest

SERVICE_FIXTURES = {"_chromium", "_r", "broker", "dask_server", "hbase", "postgres_server", "s3_server"}
# A parametrized fixture such as `database` requests these at run time, so they are not among a test's fixture names.
SERVICE_PARAMETERS = {"postgres"}


def uses_service(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    text_parameters = {value for value in parameters if isinstance(value, str)}
    return bool(SERVICE_FIXTURES.intersection(item.fixturenames) or SERVICE_PARAMETERS & text_parameters)


def pytest_itemcollected(item):
    if uses_service(item):
        item.add_marker(pytest.mark.service)
