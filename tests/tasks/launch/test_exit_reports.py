import pytest

from fournee.tasks.launch.exit_reports import ExitReport, root_cause
from fournee.training.errors import KilledError, Paused, Stopped, TransientError, UserError

LOST = ExitReport.secondary("lost the others")


@pytest.mark.parametrize(
    ("reports", "signalled", "expected"),
    [
        ([ExitReport(), ExitReport()], False, None),
        ([ExitReport(), ExitReport()], True, None),
        ([LOST, ExitReport.of(UserError("disk"))], True, UserError("disk")),
        ([LOST, ExitReport.of(TransientError("killed"))], False, TransientError("killed")),
        (
            [ExitReport.of(Stopped("signal")), ExitReport.of(Paused("window"))],
            False,
            Paused("window"),
        ),
        ([None, ExitReport()], False, TransientError("without reporting a status")),
        ([LOST, ExitReport.of(KilledError("killed"))], False, KilledError("killed")),
        ([LOST, ExitReport.of(KilledError("killed"))], True, Stopped("by a signal")),
        ([LOST, None], True, Stopped("by a signal")),
        ([], False, TransientError("without reporting a status")),
    ],
)
def test_the_root_cause_is_the_job_s_error(tmp_path, reports, signalled, expected):
    for rank, report in enumerate(reports):
        if report:
            report.write(tmp_path / f"rank-{rank}.json")
    cause = root_cause(tmp_path, signalled)
    assert type(cause) is type(expected)
    assert str(expected) in str(cause)
