"""Copying a run's result into the directory from which MONAI Label serves a model."""

from pathlib import Path

from data_prep.files import copy_file
from nodule_cad.detection.outline_calibration import CALIBRATION_FILE, OutlineCalibration
from nodule_cad.engines.training.model_cards import update_provenance_files
from nodule_cad.engines.training.run_folder import MODEL_FILE
from nodule_cad.store.layout import CASCADE, PARTS, find_bundle
from nodule_cad.store.networks import own_part
from nodule_cad.store.trained_on import TrainedOn


def deploy_run(run_directory: Path, target_directory: Path, bundle_root: Path) -> None:
    """Copy the weights with their patient lists and outline calibration.

    If `target_directory` is the `models` directory of `bundle_root`, also update the model cards and metadata.
    """
    is_in_bundle = target_directory.resolve() == (bundle_root / "models").resolve()
    TrainedOn.read([run_directory]).write(target_directory)
    if (run_directory / CALIBRATION_FILE).is_file():
        # In the pipeline's own `models` directory, calibration.json holds the probability calibration.
        directory = find_bundle(PARTS["determiner"], bundle_root) / "models" if is_in_bundle else target_directory
        if not is_in_bundle or directory.is_relative_to(bundle_root.resolve()):
            OutlineCalibration.beside(run_directory / MODEL_FILE).write(directory)
    copy_file(run_directory / MODEL_FILE, target_directory / MODEL_FILE)
    if is_in_bundle:
        network_name = own_part(bundle_root)
        update_provenance_files(bundle_root, bundle_root, retrained=[network_name] if network_name else CASCADE)
