"""Random histories of an output directory, checked against `state_model` after each step.

The invariants:

1. Missing information never lowers a category or a recommendation.
2. The directory equals a fresh run on the same scans, corrections and patients table.
3. No data crosses between patients, scans or servers.
4. Whatever is recorded as done or sent is on disk or in the PACS.

The run is derandomized. NODULE_CAD_STATE_EXAMPLES=N runs N random histories for each machine instead.
"""

import os
import shutil
import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from unittest import mock

import pydicom
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from mock_pacs import FAULTS, MockPacs
from state_model import (
    DETECTED_SITE,
    DETECTED_SIZES_MM,
    EDITED_SIZE_MM,
    MISSED_SITE,
    MISSED_SIZES_MM,
    RECOMMENDATIONS,
    Header,
    Images,
    ModelScan,
    compute_minimum_categories,
    encode_datasets,
    find_finding,
    get_rank,
    make_datasets,
    make_volume,
)
from stub_networks import SITES
from support import read_json, rows, save, table

from data_prep.reading import archive
from nodule_cad import Result
from nodule_cad.cli import main

pytestmark = pytest.mark.screening

FIRST_YEAR, MAX_SCAN_COUNT = 2005, 5
# Index of the file operation at which the command is killed, or None.
KILL_INDICES = st.none() | st.sampled_from(range(24))
LESIONS = st.fixed_dictionaries(
    {
        "detected_mm": st.sampled_from(DETECTED_SIZES_MM),
        "missed_mm": st.sampled_from(MISSED_SIZES_MM),
        "is_truncated": st.sampled_from([False] * 5 + [True]),
    }
)
PERSONS = st.sampled_from([0, 0, 0, 1])


class SimulatedKill(BaseException):
    pass


@contextmanager
def kill_at_file_operation(kill_index):
    """Fail the file operation number `kill_index` and all later ones, so that no cleanup runs, as with SIGKILL."""
    counter = count()

    def wrap_operation(operation):
        def run_or_kill(path, *arguments, **keywords):
            # The operating system releases the lock of a killed process.
            if Path(path).name != "lock" and kill_index is not None and next(counter) >= kill_index:
                raise SimulatedKill
            return operation(path, *arguments, **keywords)

        return run_or_kill

    with ExitStack() as stack:
        for name in ("replace", "rename", "unlink", "rmdir"):
            stack.enter_context(mock.patch.object(os, name, wrap_operation(getattr(os, name))))
        yield


def read_outputs(output_directory, scan_id):
    """Return a scan's result and table rows, without timings, paths and the directory's own patient code."""
    excluded_keys = {"run", "seconds", "source", "patient"}
    records = {"findings.json": [read_json(output_directory / scan_id / "findings.json")]}
    for name in ("scans.csv", "findings.csv", "candidates.csv"):
        records[name] = [row for row in rows(output_directory / name) if row["seriesuid"] == scan_id]
    return {
        (name, index, key): record[key]
        for name, listed in records.items()
        for index, record in enumerate(listed)
        for key in record.keys() - excluded_keys
    }


class OutputDirectoryMachine(RuleBasedStateMachine):
    """The rules and invariants that do not depend on where the images are stored."""

    input_format, follow_up = "dicom", True

    def __init__(self):
        super().__init__()
        self.resources = ExitStack()
        self.root = Path(self.resources.enter_context(tempfile.TemporaryDirectory()))
        self.output_directory = self.root / "out"
        self.scans, self.ages, self.patient_codes, self.fresh_outputs = {}, {}, {}, {}
        self.serial_numbers = count(1)

    def teardown(self):
        self.resources.close()

    def store_images(self, scan):
        raise NotImplementedError

    def remove_images(self, scan):
        raise NotImplementedError

    def update_outputs(self, data, changed_scan=None):
        """Run the command that brings the output directory up to date."""
        raise NotImplementedError

    def get_scan_id(self, scan):
        return scan.header.series_uid or scan.name

    def load_result(self, scan):
        return Result.load(self.output_directory / self.get_scan_id(scan) / "findings.json")

    def get_available_scans(self):
        return [scan for scan in self.scans.values() if scan.is_available]

    def get_patient_groups(self):
        groups = defaultdict(list)
        for scan in sorted(self.scans.values(), key=lambda scan: scan.year):
            groups[scan.header.patient_id if self.follow_up else scan.name].append(scan)
        return list(groups.values())

    def draw_scan(self, data, scans=None):
        names = [scan.name for scan in scans or self.get_available_scans()]
        return self.scans[data.draw(st.sampled_from(names), label="scan")]

    def draw_free_year(self, data):
        used_years = {year for scan in self.scans.values() for year in (scan.header.year, scan.table_year)}
        free_years = [year for year in range(FIRST_YEAR, FIRST_YEAR + 30) if year not in used_years]
        return data.draw(st.sampled_from(free_years[:5]), label="year")

    def create_scan(self, data, person, lesions, name=None):
        number = next(self.serial_numbers)
        series_uid = f"1.2.{number}.1" if self.input_format == "dicom" else ""
        header = Header(f"1.2.{number}", series_uid, f"id-{person}", self.draw_free_year(data))
        scan = ModelScan(name or f"scan{number}", Images(person, number, **lesions), header, location=0)
        self.scans[scan.name] = scan
        return scan

    def write_images(self, scan, directory):
        if self.input_format == "nifti":
            return save(make_volume(scan.images), directory / f"{scan.name}.nii")
        (directory / scan.name).mkdir(parents=True)
        for index, content in enumerate(encode_datasets(scan.images, scan.header)):
            (directory / scan.name / f"{index}.dcm").write_bytes(content)
        return directory / scan.name

    def get_table_rows(self, scans):
        lines = [f",{patient_id},,{age}" for patient_id, age in sorted(self.ages.items())]
        for scan in scans:
            if self.input_format == "nifti":
                lines.append(f"{scan.name},{scan.header.patient_id},{scan.year}-03-01,")
            elif scan.table_year:
                lines.append(f"{self.get_scan_id(scan)},,{scan.table_year}-03-01,")
        return ("seriesuid,patient,date,age", ",another-patient,,50", *lines)

    def write_table(self):
        return table(self.root / "patients.csv", *self.get_table_rows(self.scans.values()))

    def run_command(self, data, *arguments, expected_status=0):
        """Run the command. If it is killed, check what it left and run it again."""
        arguments = list(map(str, arguments))
        try:
            with kill_at_file_operation(data.draw(KILL_INDICES, label=f"kill {arguments[0]} at")):
                exit_status = main(arguments)
        except SimulatedKill:
            self.assert_tables_match_files()
            exit_status = main(arguments)
        assert exit_status == expected_status, f"exit status of {arguments[0]}"

    def add_initial_visits(self, data):
        for _ in range(2):
            self.store_images(self.create_scan(data, 0, data.draw(LESIONS, label="lesions")))
        self.update_outputs(data)

    @precondition(lambda self: len(self.scans) < MAX_SCAN_COUNT)
    @rule(data=st.data(), person=PERSONS, lesions=LESIONS)
    def add_visit(self, data, person, lesions):
        self.store_images(scan := self.create_scan(data, person, lesions))
        self.update_outputs(data, scan)

    @precondition(lambda self: len(self.get_available_scans()) > 1)
    @rule(data=st.data(), remove_result=st.booleans(), add_visit=st.booleans())
    def delete_visit(self, data, remove_result, add_visit):
        self.remove_images(scan := self.draw_scan(data))
        scan.is_available = False
        if remove_result:
            shutil.rmtree(self.output_directory / self.get_scan_id(scan))
            del self.scans[scan.name]
        if add_visit and len(self.scans) < MAX_SCAN_COUNT:
            self.add_visit(data, scan.images.person, data.draw(LESIONS, label="lesions"))
        else:
            self.update_outputs(data)

    @precondition(lambda self: len(self.get_available_scans()) < len(self.scans))
    @rule(data=st.data())
    def restore_visit(self, data):
        scan = self.draw_scan(data, [scan for scan in self.scans.values() if not scan.is_available])
        scan.is_available = True
        self.store_images(scan)
        self.update_outputs(data, scan)

    @rule(data=st.data(), lesions=LESIONS, keep_uid=st.booleans())
    def replace_series(self, data, lesions, keep_uid):
        """Other images of the same study replace the series, at the same path."""
        self.remove_images(scan := self.draw_scan(data))
        number = next(self.serial_numbers)
        scan.images, scan.corrections = Images(scan.images.person, number, **lesions), []
        if scan.header.series_uid and not keep_uid:
            scan.header = replace(scan.header, series_uid=f"{scan.header.study_uid}.{number}")
        self.store_images(scan)
        self.update_outputs(data, scan)

    @rule(data=st.data(), attribute=st.sampled_from(["patient_id", "year"]))
    def edit_header(self, data, attribute):
        """Change the date, or toggle a typing error in the patient id. The voxels stay the same."""
        self.remove_images(scan := self.draw_scan(data))
        patient_ids = {f"id-{scan.images.person}", f"typo-{scan.images.person}"} - {scan.header.patient_id}
        value = self.draw_free_year(data) if attribute == "year" else patient_ids.pop()
        scan.header = replace(scan.header, **{attribute: value})
        self.store_images(scan)
        self.update_outputs(data, scan)

    @rule(data=st.data(), column=st.sampled_from(["date", "age"]))
    def edit_table(self, data, column):
        """Add a value to the patients table, or remove it if it is there."""
        scan = self.draw_scan(data)
        if column == "date":
            scan.table_year = None if scan.table_year else self.draw_free_year(data)
        elif not self.ages.pop(scan.header.patient_id, None):
            self.ages[scan.header.patient_id] = 60 + scan.images.person
        self.update_outputs(data)

    def get_valid_actions(self, scan):
        """Return the corrections that would change `scan`."""
        result = self.load_result(scan)
        is_correctable = scan.images.get_size(DETECTED_SITE) and not scan.has_correction("reject")
        missed_finding = find_finding(result.findings, MISSED_SITE)
        conditions = {
            "add": scan.images.missed_mm and not (missed_finding and missed_finding.review),
            "reject": is_correctable,
            "edit": is_correctable and not scan.has_correction("edit"),
            "reviewed": not result.reviewed,
        }
        return [action for action, is_valid in conditions.items() if is_valid]

    def run_correction(self, data, scan, action):
        point = {"add": SITES[MISSED_SITE], "reject": SITES[DETECTED_SITE], "edit": SITES[DETECTED_SITE]}
        cells = (self.get_scan_id(scan), action, *point.get(action, ()), *[EDITED_SIZE_MM] * (action == "edit"))
        lines = ("seriesuid,action,coordX,coordY,coordZ,size_mm", ",".join(map(str, cells)))
        self.run_command(data, "correct", self.output_directory, table(self.root / "corrections.csv", *lines))

    @rule(data=st.data(), action_count=st.sampled_from([1, 2, 3]))
    def correct_visits(self, data, action_count):
        for _ in range(action_count):
            scan = self.draw_scan(data)
            if actions := self.get_valid_actions(scan):
                self.run_correction(data, scan, action := data.draw(st.sampled_from(actions), label="action"))
                scan.corrections.append((action, self.load_result(scan).lung_rads))

    @precondition(lambda self: any(scan.corrections for scan in self.get_available_scans()))
    @rule(data=st.data())
    def undo_correction(self, data):
        scan = self.draw_scan(data, [scan for scan in self.get_available_scans() if scan.corrections])
        self.run_correction(data, scan, "undo")
        scan.corrections.pop()

    @invariant()
    def check_output_directory(self):
        self.assert_every_scan_is_listed()
        self.assert_tables_match_files()
        self.assert_patients_are_separate()
        for visits in self.get_patient_groups():
            for scan in visits:
                self.assert_corrections_match(scan)
            self.assert_categories_are_not_lowered(visits)
            if all(scan.is_available for scan in visits):
                self.assert_equal_to_fresh_run(visits)
        for scan in self.get_available_scans():
            scan.last_category = self.load_result(scan).lung_rads

    def assert_categories_are_not_lowered(self, visits):
        """Invariant 1. With complete information, the category must also be no higher than the model's."""
        is_complete = all(scan.is_available and not (scan.images.is_truncated or scan.corrections) for scan in visits)
        for scan, minimum in zip(visits, compute_minimum_categories(visits), strict=True):
            result = self.load_result(scan)
            if not scan.is_available:
                minimum = min(minimum, scan.last_category, key=get_rank)
            message = f"invariant 1: {scan.name} is {result.lung_rads} ({result.lung_rads_rule}), expected {minimum}"
            assert get_rank(result.lung_rads) >= get_rank(minimum), message
            assert not is_complete or result.lung_rads == minimum, message
            if result.lung_rads != "0":
                assert RECOMMENDATIONS[get_rank(result.lung_rads)] in result.recommendation, "invariant 1"

    def assert_every_scan_is_listed(self):
        """Invariant 2, for the set of scans."""
        expected = sorted((self.get_scan_id(scan), "ok", f"{scan.year}-03-01") for scan in self.scans.values())
        scan_rows = [row for row in rows(self.output_directory / "scans.csv") if row["seriesuid"]]
        assert sorted((row["seriesuid"], row["status"], row["date"]) for row in scan_rows) == expected, "invariant 2"
        result_ids = sorted(path.parent.name for path in self.output_directory.glob("*/findings.json"))
        assert result_ids == [scan_id for scan_id, _, _ in expected], "invariant 2: stale result directory"

    def assert_equal_to_fresh_run(self, visits):
        """Invariant 2. The fresh run has only this patient's scans, so any influence of another patient shows too."""
        paths = {self.get_scan_id(scan): self.output_directory / self.get_scan_id(scan) for scan in visits}
        logs = {
            scan_id: (path / "corrections.json").read_bytes()
            for scan, (scan_id, path) in zip(visits, paths.items(), strict=True)
            if scan.corrections or (path / "corrections.json").exists()
        }
        table_rows = self.get_table_rows(visits)
        key = (*((scan.images, scan.header) for scan in visits), *logs.items(), table_rows)
        if key not in self.fresh_outputs:
            self.fresh_outputs[key] = self.run_fresh(visits, logs, table_rows)
        for scan_id, expected in self.fresh_outputs[key].items():
            assert read_outputs(self.output_directory, scan_id) == expected, f"invariant 2: {scan_id} is stale"

    def run_fresh(self, visits, logs, table_rows):
        with tempfile.TemporaryDirectory() as directory:
            root = Path(directory)
            for scan in visits:
                self.write_images(scan, root / "scans")
            for scan_id, log in logs.items():
                (root / "out" / scan_id).mkdir(parents=True)
                (root / "out" / scan_id / "corrections.json").write_bytes(log)
            options = ["--patients", table(root / "patients.csv", *table_rows), *["--follow-up"] * self.follow_up]
            assert main(["detect", str(root / "scans"), "-o", str(root / "out"), "--outputs", "tables", *options]) == 0
            return {scan_id: read_outputs(root / "out", scan_id) for scan_id in map(self.get_scan_id, visits)}

    def assert_corrections_match(self, scan):
        """Invariants 2 and 3: a scan has its own images' findings and corrections, and no others."""
        result, message = self.load_result(scan), f"invariant 3: {scan.name} with {scan.corrections}"
        assert bool(result.rejected) == scan.has_correction("reject"), message
        assert scan.corrections or not (result.reviewed or any(one.review for one in result.findings)), message
        finding = find_finding(result.findings, DETECTED_SITE)
        size_mm = EDITED_SIZE_MM if scan.has_correction("edit") else scan.images.get_size(DETECTED_SITE)
        if size_mm and not scan.has_correction("reject"):
            assert finding and finding.size_mm == pytest.approx(size_mm, abs=1.3), message
        else:
            assert not finding, message
        if scan.has_correction("add") or not scan.images.missed_mm:
            assert bool(find_finding(result.findings, MISSED_SITE)) == bool(scan.images.missed_mm), message
        if result.reviewed:
            actions = [action for action, _ in scan.corrections]
            assert "reviewed" in actions, message
            seen_categories = [category for _, category in scan.corrections[actions.index("reviewed") :]]
            assert result.lung_rads in seen_categories, f"invariant 2: no reader saw the category of {scan.name}"

    def assert_patients_are_separate(self):
        """Invariant 3: patient codes are stable and unique, and a nodule's history stays within its patient."""
        codes = {row["seriesuid"]: row["patient"] for row in rows(self.output_directory / "scans.csv")}
        for visits in self.get_patient_groups():
            scan_ids = set(map(self.get_scan_id, visits))
            for scan in visits:
                code, result = codes[self.get_scan_id(scan)], self.load_result(scan)
                assert self.patient_codes.setdefault(scan.header.patient_id, code) == code, "invariant 3"
                if scan.is_available:
                    history = {seen.seriesuid for one in (*result.findings, *result.gone) for seen in one.history}
                    assert result.patient == code and history <= scan_ids, f"invariant 3: history of {scan.name}"
        assert len(set(self.patient_codes.values())) == len(self.patient_codes), "invariant 3: merged patients"

    def assert_tables_match_files(self):
        """Invariant 4, which also holds after a kill: a scan that is listed as ok has that result on disk."""
        scans_path = self.output_directory / "scans.csv"
        for row in rows(scans_path) if scans_path.exists() else ():
            directory = self.output_directory / row["seriesuid"]
            # A result directory that the user has just removed stays listed until a run gets to the tables.
            if row["status"] != "ok" or not (directory.exists() or row["seriesuid"] in self.get_scan_ids()):
                continue
            record, log_path = read_json(directory / "findings.json"), directory / "corrections.json"
            stored = (record["lung_rads"], str(len(record["findings"])), str(record["reviewed"]).lower())
            assert (row["lung_rads"], row["findings"], row["reviewed"]) == stored, "invariant 4: stale scans.csv"
            sizes = {name: (directory / name).stat().st_size for name in record["run"]["files"]}
            assert sizes == record["run"]["files"], "invariant 4: missing output"
            if log_path.exists() and record["revision"]:
                steps = [correction["step"] for correction in read_json(log_path)["corrections"]]
                assert record["revision"] == max(steps), "invariant 4: a stored correction is not applied"

    def get_scan_ids(self):
        return set(map(self.get_scan_id, self.scans.values()))


class FileMachine(OutputDirectoryMachine):
    """`detect` on DICOM series, on DICOM series without a SeriesInstanceUID, or on NIfTI files."""

    @initialize(
        data=st.data(),
        input_format=st.sampled_from(["dicom", "nifti", "dicom without uid"]),
        follow_up=st.sampled_from([True, True, True, False]),
    )
    def create_directory(self, data, input_format, follow_up):
        self.input_format, self.follow_up, self.paths = input_format, follow_up, {}
        self.add_initial_visits(data)

    def store_images(self, scan):
        self.paths[scan.name] = self.write_images(scan, self.root / "scans" / f"disk{scan.location}")

    def remove_images(self, scan):
        path = self.paths.pop(scan.name)
        (shutil.rmtree if path.is_dir() else os.unlink)(path)

    def update_outputs(self, data, changed_scan=None):
        path = self.root / "scans"
        if self.output_directory.exists() and data.draw(st.booleans(), label="give only one scan"):
            path = self.paths[(changed_scan or self.draw_scan(data)).name]
        options = ("--outputs", "tables,markups", "--patients", self.write_table(), *["--follow-up"] * self.follow_up)
        self.run_command(data, "detect", path, "-o", self.output_directory, *options)

    @rule(data=st.data(), leave_directory=st.booleans())
    def move_visit(self, data, leave_directory):
        old_path = self.paths[(scan := self.draw_scan(data)).name]
        self.remove_images(scan)
        if leave_directory and self.input_format != "nifti":
            old_path.mkdir()
        scan.location += 1
        self.store_images(scan)
        self.update_outputs(data, scan)

    @rule(data=st.data(), lesions=LESIONS)
    def replace_with_other_patient(self, data, lesions):
        """A series with a UID counts as deleted when another exam takes its path. Any other scan is superseded."""
        self.remove_images(old_scan := self.draw_scan(data))
        name = old_scan.name
        if old_scan.header.series_uid:
            old_scan.name, old_scan.is_available = f"scan{next(self.serial_numbers)}", False
            self.scans[old_scan.name] = old_scan
        scan = self.create_scan(data, 1 - old_scan.images.person, lesions, name)
        scan.location = old_scan.location
        self.store_images(scan)
        self.update_outputs(data, scan)


class PacsMachine(OutputDirectoryMachine):
    """`pacs --send` on two servers with different tokens. One patient may have visits on both."""

    @initialize(data=st.data(), vendor=st.sampled_from(["generic", "azure", "dcm4chee"]))
    def create_directory(self, data, vendor):
        self.servers = [self.resources.enter_context(MockPacs(vendor)) for _ in range(2)]
        self.changed_server_index = None
        self.resources.enter_context(mock.patch.object(archive, "RETRIES", archive.RETRIES.new(backoff_factor=0)))
        self.add_initial_visits(data)

    def create_scan(self, data, person, lesions, name=None):
        scan = super().create_scan(data, person, lesions, name)
        scan.location = data.draw(st.sampled_from([0, 0, 1]), label="server")
        return scan

    def store_images(self, scan):
        self.servers[scan.location].add_instances(make_datasets(scan.images, scan.header))

    def remove_images(self, scan):
        self.servers[scan.location].delete_instances(scan.header.study_uid)
        self.changed_server_index = scan.location

    @contextmanager
    def prepare_pacs_command(self, server_index):
        options = ["--send", "--outputs", "tables,dicom", "--patients", self.write_table()]
        with mock.patch.dict(os.environ, NODULE_CAD_PACS_TOKEN=f"token{server_index}"):
            yield ["pacs", self.servers[server_index].url, "-o", str(self.output_directory), *options]

    def update_outputs(self, data, changed_scan=None):
        """Poll each server, starting with the first that changed. That poll may meet a fault, and is then repeated."""
        indices = sorted({scan.location for scan in self.scans.values()} | self.get_polled_server_indices())
        if self.changed_server_index is None and changed_scan:
            self.changed_server_index = changed_scan.location
        indices.sort(key=lambda index: index != self.changed_server_index)
        self.changed_server_index = None
        if fault := data.draw(st.none() | st.sampled_from(FAULTS), label="fault"):
            self.servers[indices[0]].inject_fault(fault)
            with self.prepare_pacs_command(indices[0]) as arguments:
                exit_status = main(arguments)
            self.servers[indices[0]].clear_faults()
            self.assert_tables_match_files()
            if exit_status == 0:
                self.assert_results_are_stored(indices[0])
        for index in indices:
            with self.prepare_pacs_command(index) as arguments:
                self.run_command(data, *arguments, expected_status=0 if self.servers[index].get_instances() else 1)
            self.assert_results_are_stored(index)

    def get_polled_server_indices(self):
        return {index for index, server in enumerate(self.servers) if server.requests}

    @rule(data=st.data(), modality=st.sampled_from(["SR", "SEG"]))
    def delete_sent_result(self, data, modality):
        scan = self.draw_scan(data)
        self.servers[scan.location].delete_instances(scan.header.study_uid, modality)
        self.update_outputs(data, scan)

    def assert_results_are_stored(self, server_index):
        """Invariant 4: after exit status 0, the server has the current SEG and SR of each of its series."""
        for scan in self.get_available_scans():
            if scan.location == server_index:
                directory = self.output_directory / self.get_scan_id(scan)
                assert (directory / "sr.dcm").exists(), f"invariant 4: {scan.name} has no SR"
                for path in directory.glob("*.dcm"):
                    uid = pydicom.dcmread(path, specific_tags=["SOPInstanceUID"]).SOPInstanceUID
                    assert self.servers[server_index].get_instances(uid), f"invariant 4: {path} is not in the PACS"

    @invariant()
    def check_servers_are_separate(self):
        """Invariant 3: a server gets only its own token, and only results for the studies and patients that it has."""
        for index, server in enumerate(self.servers):
            assert {request.authorization for request in server.requests} <= {None, f"Bearer token{index}"}
            headers = [scan.header for scan in self.get_available_scans() if scan.location == index]
            actual = {(instance.StudyInstanceUID, instance.PatientID) for instance in server.get_instances()}
            assert actual == {(header.study_uid, header.patient_id) for header in headers}, "invariant 3"


@pytest.mark.parametrize(("machine", "example_count"), [(FileMachine, 8), (PacsMachine, 3)])
def test_invariants_hold_after_each_step(stub_networks, machine, example_count):
    requested_count = int(os.environ.get("NODULE_CAD_STATE_EXAMPLES", 0))
    machine_settings = settings(
        max_examples=requested_count or example_count,
        stateful_step_count=8,
        derandomize=not requested_count,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # Shrinking would repeat hundreds of histories of several seconds each.
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(machine, settings=machine_settings)
