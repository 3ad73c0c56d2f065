"""Networks and losses: tensors in, tensors out."""

from custom_nets.cascade.candidate import CandidateUNet
from custom_nets.cascade.determiner import DeterminerUNet
from custom_nets.cascade.loss import SegmentationLoss
from custom_nets.cascade.lung import LungUNet
from custom_nets.joint3d.loss import DetectorLoss
from custom_nets.joint3d.network import JointDetector
from custom_nets.lobes import LobeUNet

__all__ = [
    "CandidateUNet",
    "DetectorLoss",
    "DeterminerUNet",
    "JointDetector",
    "LobeUNet",
    "LungUNet",
    "SegmentationLoss",
]
