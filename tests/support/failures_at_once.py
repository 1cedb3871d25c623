"""A pytest plugin that prints each failure as it happens, since a run that is killed prints no summary."""

import pytest


class Printer:
    def __init__(self, config):
        self._config = config

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        if report.failed:
            self._config.pluginmanager.get_plugin("terminalreporter").write_line(report.longreprtext)


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist's workers send their reports here
        config.pluginmanager.register(Printer(config))
