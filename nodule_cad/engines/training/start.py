"""The weights that a run starts from."""

from dataclasses import dataclass

from torch import nn

from data_prep.errors import InputError
from nodule_cad import options
from nodule_cad.detection.outline_calibration import OutlineCalibration
from nodule_cad.store.networks import Networks, load_part, load_trained, locate, outline_weights, own_part
from nodule_cad.store.trained_on import TrainedOn


@dataclass(frozen=True)
class Start:
    """The bundle's own weights, those at `weights`, or none."""

    bundle_root: object
    weights: object
    from_scratch: object

    def load(self, network: nn.Module) -> TrainedOn:
        """Returns whom those weights were trained on."""
        if not options.flag("from_scratch", self.from_scratch):
            return load_trained(network, self.bundle_root, self.weights)
        if self.weights is not None:
            raise InputError(
                "Both weights and from_scratch are set. To start from the weights, add --from_scratch false."
            )
        if isinstance(network, Networks):  # The cascade's training leaves the 3D detector as it is.
            return load_part(network.detector, "detector", locate(self.bundle_root))
        return TrainedOn()

    def outline_calibration(self) -> OutlineCalibration | None:
        """Return the initial weights' calibration, the default if there are none, or None for another network."""
        root = locate(self.bundle_root)
        if own_part(root) not in ("determiner", None):
            return None
        if options.flag("from_scratch", self.from_scratch):
            return OutlineCalibration.get_default()
        return OutlineCalibration.beside(outline_weights(root, self.weights))
