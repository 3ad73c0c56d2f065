"""Detecting NaN and infinity in network outputs before a comparison, top-k or sigmoid discards them."""

import torch
from torch import Tensor

from data_prep.errors import Unavailable
from nodule_cad.devices import to_host


class NonFiniteOutputError(Unavailable):
    """A network produced NaN or infinity. The scan is not the cause, so its status is `failed` and it is retried."""

    @classmethod
    def from_network(cls, network_name: str) -> "NonFiniteOutputError":
        return cls(
            f"the {network_name} network produced NaN or infinite values, so there is no result. "
            "Set precision to fp32 and int8 to false; if the error remains, restore the network's weights."
        )


class FiniteCheck:
    """Collects finiteness flags on the device, and reads them in the same transfer as the stage's results."""

    def __init__(self, network_name: str) -> None:
        self.network_name = network_name
        self._extrema: list[Tensor] = []

    def record(self, output: Tensor) -> Tensor:
        """Include `output` in the check and return it. `amin` and `amax` propagate NaN without allocating a mask."""
        if output.numel():
            self._extrema += [output.amin().float(), output.amax().float()]
        return output

    def transfer_to_host(self, *tensors: Tensor) -> list[Tensor]:
        """Copy `tensors` to the host in one transfer.

        Raises:
            NonFiniteOutputError: If a recorded output contains NaN or infinity.
        """
        if not self._extrema:
            return to_host(*tensors)
        is_finite, *host_tensors = to_host(torch.stack(self._extrema).isfinite().all(), *tensors)
        if not is_finite:
            raise NonFiniteOutputError.from_network(self.network_name)
        return host_tensors
