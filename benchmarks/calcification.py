"""Which crops get Lung-RADS 1 for benign calcification, and the suggestion of fat, against the readers' ratings."""

import math
import statistics
from collections import defaultdict

import numpy as np
from development_data import Development

from nodule_cad import Detector
from nodule_cad.scoring.statistics import counted, proportion

SOLIDLY_CALCIFIED, SUSPICIOUS_FROM = 3, 3.5


def main() -> None:
    given = Development.parser(__doc__).parse_args()
    data = Development(given.images, given.tables)
    detector = Detector(search_region="whole", bundles=given.bundles)
    for split in ("train", "dev"):
        flags = defaultdict(list)
        for scan, sphere, _ in (crop for crop in data.crops(split) if crop[0].id in data.readers):
            findings = detector.detect(scan).findings
            hits = [f for f in findings if math.dist(f.center_lps_mm, sphere.center_lps_mm) < sphere.diameter_mm / 2]
            rated_1 = any(finding.lung_rads == "1" for finding in hits)
            calcification, malignancy = (
                [row.number(name) for row in data.readers[scan.id]] for name in ("calcification", "malignancy")
            )
            if statistics.median(calcification) == SOLIDLY_CALCIFIED:
                flags["solidly calcified, rated 1"].append(rated_1)
            if statistics.mean(malignancy) >= SUSPICIOUS_FROM:
                flags["suspicious, rated 1"].append(rated_1)
            flags["any, fat suggested"].append(any("fat" in text for f in hits for text in f.suggestions))
        for name, values in flags.items():
            print(f"{split}, {name}: {counted(proportion(np.array(values)))}")


if __name__ == "__main__":
    main()
