import pytest

from bertpre.report.charts import Drawn


@pytest.fixture(scope="module", autouse=True)
def without_pictures():
    """Drawing the charts takes a fifth of a tiny run. The report keeps their titles."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bertpre.report.draw", lambda chart: Drawn(chart, ""))
        yield
