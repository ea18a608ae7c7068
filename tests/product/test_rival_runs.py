"""Two commands that are given one output folder, and a report that fails."""

import jinja2
import numpy as np
import pytest

from daskkm.cli import main
from daskkm.commands.progress import Display
from tests.product.commands import RESULTS, contents, labels, names_in, record

pytestmark = pytest.mark.slow

FIT = ("fit", "noise.npy", "-o", "out", "--seed", "0", "--tol", "0", "--max-iter", "9", "-k")


@pytest.fixture
def meanwhile(command, monkeypatch):
    """Has a function called once a fit has done three iterations. Returns the iterations that are shown."""
    np.save("noise.npy", np.random.default_rng(0).standard_normal((2000, 4)))
    on_event = Display.on_event

    def arrange(rival):
        shown, displays = [], []

        def spy(display, event):
            on_event(display, event)
            displays.append(display)
            if display is displays[0] and event.seconds is not None:
                shown.append(event.iteration)
                if event.iteration == 3:
                    rival()

        monkeypatch.setattr(Display, "on_event", spy)
        return shown

    return arrange


@pytest.mark.parametrize("flags", ["21", "21 --resume"])
def test_a_refused_second_command_changes_nothing(command, meanwhile, tmp_path, flags):
    def rival():
        before = contents(tmp_path / "out")
        with pytest.raises(SystemExit, match="2"):
            main([*FIT, *flags.split()])
        assert contents(tmp_path / "out") == before

    shown = meanwhile(rival)
    assert command(*FIT, 20).status == 0
    assert shown[-1] == 9
    assert names_in("out") == RESULTS


@pytest.mark.parametrize("flags", ["", "--sample-size 50%"])
def test_a_run_that_was_taken_over_stops_at_the_next_pass(command, meanwhile, flags):
    shown = meanwhile(lambda: main([*FIT, "4", "--overwrite"]))
    command(*FIT, 20, *flags.split()).refused("another run has taken over")
    assert shown == [1, 2, 3]
    assert names_in("out") == RESULTS
    assert labels("out").max() == 3


@pytest.mark.filterwarnings("default:report.html could not be made:RuntimeWarning")
def test_results_are_published_when_the_report_fails(command, data, monkeypatch):
    monkeypatch.setattr(jinja2.Template, "render", lambda *_, **__: 1 / 0)
    outcome = command("fit", data, "-k", 4, "-o", "out")
    assert outcome.status == 0
    (warning,) = record("out")["warnings"]
    assert outcome.err == f"daskkm: warning: {warning}\n"
    assert "report.html could not be made: ZeroDivisionError" in warning
    assert names_in("out") == [name for name in RESULTS if name != "report.html"]
    assert labels("out").max() == 3
