"""8-bit integers must give the findings of floating point, and only ever run with ranges measured on those weights."""

import json
import math

import numpy as np
import pytest
from support import LIDC_NODULES, around_nodule, as_scan, nearest

from custom_nets import int8
from nodule_cad import Detector, InputError
from nodule_cad.detection.int8_runtime import read_ranges
from nodule_cad.detection.pipeline import PROPOSERS
from nodule_cad.store.layout import PARTS, WEIGHTS
from nodule_cad.store.weights import read_weights, save_weights
from nodule_cad.tools import ranges
from nodule_cad.tools.adopt import copy_bundles

pytestmark = pytest.mark.skipif(not int8.is_supported(), reason="needs a processor with AVX2")


def marks(volume, **options):
    result = Detector(search_region="whole", device="cpu", **options).examine(as_scan(volume)).result
    return [(mark.center_lps_mm, mark.probability) for mark in result.candidates]


@pytest.fixture
def retrained(tmp_path):
    bundles = copy_bundles(tmp_path)
    for file in (bundles / PARTS[part] / WEIGHTS for part in PROPOSERS):
        save_weights({name: w * 1.01 if w.ndim > 1 else w for name, w in read_weights(file).items()}, file)
    return bundles


def test_the_shipped_weights_have_ranges(quick):
    known = quick.chain.inferer.runtime.ranges
    assert set(known) == {quick.pipeline.weights[part] for part in PROPOSERS}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_real_nodules_are_the_same_as_in_floating_point(precision, lidc):
    place, _ = LIDC_NODULES[1]
    volume = lidc.scan.volume
    scan = as_scan(volume.crop(volume.grid.box_around(np.add(place, [[-24], [24]]))))
    fast, exact = (
        nearest(Detector(search_region="whole", device="cpu", **options).examine(scan).result.findings, place)
        for options in ({"precision": precision}, {"precision": "fp32", "int8": False})
    )
    assert math.dist(fast.center_lps_mm, exact.center_lps_mm) < 0.5
    assert fast.probability == pytest.approx(exact.probability, abs=0.05)
    assert fast.volume_mm3 == pytest.approx(exact.volume_mm3, rel=0.1)


def test_other_weights_run_in_floating_point_until_they_are_measured(retrained, prepared, phantom, monkeypatch):
    crop = around_nodule(phantom)
    exact = marks(crop, bundles=retrained, int8=False)
    assert ranges.measure_ranges(retrained, prepared) == list(PROPOSERS)  # Three nodules are too few.
    assert marks(crop, bundles=retrained) == exact

    monkeypatch.setattr(ranges, "FEWEST_NODULES", 3)
    monkeypatch.setattr(ranges, "_MOST_SCANS", 0)
    assert ranges.measure_ranges(retrained, prepared) == []
    fast = marks(crop, bundles=retrained)
    assert fast != exact and math.dist(fast[0][0], exact[0][0]) < 0.5
    assert fast[0][1] == pytest.approx(exact[0][1], abs=0.05)


def test_ranges_of_a_later_release_are_refused(tmp_path):
    (file := tmp_path / "ranges.json").write_text(json.dumps({"format_version": 2}))
    with pytest.raises(InputError, match="later release"):
        read_ranges(file)
