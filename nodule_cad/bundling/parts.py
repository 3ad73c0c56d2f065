"""The pipeline's `network_def`, as `monai.bundle.load` and the export commands build it."""

from collections.abc import Sequence

from nodule_cad.store.networks import Networks, locate


def build_networks(bundle_root: object, paper: object = False, dense: Sequence[str] | None = None) -> Networks:
    """Those commands leave `bundle_root` unset, so the bundle is found by the config that is being read."""
    return Networks.of(locate(bundle_root), paper, dense)
