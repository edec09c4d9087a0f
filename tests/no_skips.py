"""CI's rule: a test that does not run has failed, however it came to skip, unless it is marked `hardware`."""

import pytest

from tests import needs


def _forbid_skip(report, node):
    if needs.IN_CI and report.skipped and not node.get_closest_marker("hardware"):
        reason = vars(report).pop("wasxfail", None) or report.longrepr
        report.outcome, report.longrepr = "failed", f"CI lets no test skip or xfail, and this one did: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _forbid_skip((yield), item)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _forbid_skip((yield), collector)
