"""A pytest plugin for `make test-gpu`: run only the tests that use the device "cuda", and print failures at once."""


def _uses_the_device(item):
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    return parameters.get("device") == "cuda" or "cuda" in getattr(item, "fixturenames", ()) or "cuda" in item.name


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _uses_the_device(item)])
    items[:] = filter(_uses_the_device, items)


class _PromptFailures:
    """Prints why a test failed at once, and not only in the summary: time on a GPU may run out before that."""

    def __init__(self, config):
        self.config = config

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self.config.pluginmanager.get_plugin("terminalreporter").write_line(f"\n{report.longreprtext}")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_PromptFailures(config))
