"""Drawing training patches from prepared cases on disk.

A sampler picks a place and reads a `Draft` about it. A config's transforms then take a dictionary with that `draft`:
first those that change its voxels, then one that warps it into `image` and `label`, then any of MONAI's own.
"""

from data_prep.sampling.augment import InsertLesiond, LungWindowd, SimulateScannerd
from data_prep.sampling.lobe_sampler import DeformLungd, LobeSampler
from data_prep.sampling.lung_augment import AddBeddingd, AddDiseased, NarrowViewd, RemoveLungd
from data_prep.sampling.lung_sampler import LungSampler, WarpSlicesd
from data_prep.sampling.nodule_sampler import NoduleSampler, WarpAboutPlaced

__all__ = [
    "AddBeddingd",
    "AddDiseased",
    "DeformLungd",
    "InsertLesiond",
    "LobeSampler",
    "LungSampler",
    "LungWindowd",
    "NarrowViewd",
    "NoduleSampler",
    "RemoveLungd",
    "SimulateScannerd",
    "WarpAboutPlaced",
    "WarpSlicesd",
]
