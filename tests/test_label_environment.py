"""The command line in the MONAI Label environment, which has pydicom 2."""

import pytest
from stub_networks import SITES, get_series_uid, write_visit
from support import ROOT, assert_at, centers, python, rows

pytestmark = pytest.mark.label
ENVIRONMENT = ROOT / ".venv-label"


def test_dicom_is_read_and_writing_it_fails_with_the_cause(tmp_path):
    write_visit(tmp_path / "series", {"right_upper": 10}, year=2021)
    arguments = ("-m", "nodule_cad", "detect", tmp_path / "series", "-o", tmp_path / "out")
    process = python(*arguments, executable=ENVIRONMENT / "bin" / "python", check=False)
    assert process.returncode == 1 and "writing DICOM needs pydicom 3, but 2.4.4 is installed" in process.stderr
    assert_at(centers(rows(tmp_path / "out" / "findings.csv")), [SITES["right_upper"]], 1)
    assert (tmp_path / "out" / get_series_uid(2021) / "report.html").exists()
