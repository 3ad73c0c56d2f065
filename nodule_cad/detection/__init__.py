"""From a scan to its marks. A stage says how one network is applied; that network's bundle holds its settings."""

from nodule_cad.detection.candidate_stage import CandidateStage
from nodule_cad.detection.detector_stage import DetectorStage
from nodule_cad.detection.determiner_stage import DeterminerStage
from nodule_cad.detection.int8_runtime import Int8Runtime
from nodule_cad.detection.lobe_stage import LobeStage
from nodule_cad.detection.lung_stage import LungStage
from nodule_cad.detection.marks import Fusion
from nodule_cad.detection.runtime import TorchRuntime

__all__ = [
    "CandidateStage",
    "DetectorStage",
    "DeterminerStage",
    "Fusion",
    "Int8Runtime",
    "LobeStage",
    "LungStage",
    "TorchRuntime",
]
