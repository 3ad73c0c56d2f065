"""Which scans are of one patient, and of which day."""

import pytest
from support import (
    table,
)

from data_prep.annotations.patients import Patients
from data_prep.reading.identity import Identity, is_placeholder
from nodule_cad import InputError
from nodule_cad.engines.patient_ids import assign_patients
from nodule_cad.store.register import Entry, Register


def named(tmp_path, *identities, lines=(), header_ids=False):
    (tmp_path / ".nodule-cad").mkdir(exist_ok=True)
    blank = {"path": "", "shown": "", "fingerprint": "", "named_by_uid": True, "refusal": None}
    entries = [Entry(id=f"s{number}", identity=identity, **blank) for number, identity in enumerate(identities)]
    patients = Patients(tmp_path / table(tmp_path / "p.csv", *lines) if lines else None)
    return assign_patients(entries, patients, Register(tmp_path), header_ids=header_ids)


def test_who_counts_as_one_patient(tmp_path):
    def patients(*identities, **options):
        return [entry.patient for entry in named(tmp_path, *identities, **options)]

    assert len(set(patients(Identity(), Identity(), Identity(study_uid="1.2"), Identity(study_uid="1.3")))) == 4
    assert len(set(patients(Identity("7"), Identity("7", "A")))) == 1
    assert len(set(patients(Identity("7", "A"), Identity("7", "B"), Identity("07", "A")))) == 3
    assert patients(Identity("7"), header_ids=True) == ["7"]
    assert patients(Identity("7"), Identity("7"), lines=["seriesuid,patient", "s0,mine"]) == ["mine"] * 2
    assert patients(Identity("7"), lines=["patient,age", "7,60"]) == patients(Identity("7")) != ["7"]
    assert all(map(is_placeholder, ("ANONYMOUS", "Anon", "000000", "Patient ID", "n/a", "xxx")))
    assert not any(map(is_placeholder, ("anon-17", "P1", "007", "Patient 2")))


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (["2024-03-01", "20240402", "2024/5/3 10:30"], ["2024-03-01", "2024-04-02", "2024-05-03"]),
        (["1.3.2024", "3/14/2024", "3/1/2024"], ["2024-03-01", "2024-03-14", "2024-03-01"]),
        (["14/3/2024", "3/1/2024", "n/a"], ["2024-03-14", "2024-01-03", None]),
        (["1-Mar-2024", "2 April 2024", "May 3 2024"], ["2024-03-01", "2024-04-02", "2024-05-03"]),
        (["3/1/2024"], "day or its month first"),
        (["45352"], "not understood"),
        (["2024-02-30"], "not understood"),
    ],
)
def test_dates_as_spreadsheets_save_them(written, expected, tmp_path):
    lines = ["seriesuid,date", *(f"s{number},{text}" for number, text in enumerate(written))]
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            named(tmp_path, Identity(), lines=lines)
    else:
        assert [entry.date for entry in named(tmp_path, *[Identity()] * 3, lines=lines)] == expected
