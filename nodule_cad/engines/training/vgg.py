"""Getting trained weights for the perceptual loss."""

from pathlib import Path

from torch import nn

from custom_nets.cascade.perceptual import ResNetFeatures, VggFeatures
from data_prep.errors import InputError, one_line
from nodule_cad import options
from nodule_cad.store.weights import read_weights

VGG, STAND_IN = "timm/vgg19.tv_in1k", "timm/resnet18.a1_in1k"


def load_vgg(perceptual: float, weights: object, layer: int, model: str = VGG) -> nn.Module | None:
    """The `model`, from the file `weights` or else the model hub. Nothing is loaded when the term's weight is 0."""
    if not options.number("perceptual", perceptual, 0, 1e6):
        return None
    options.one_of("model", model, (VGG, STAND_IN))
    path = _download(model) if weights is None else options.path("vgg_weights", weights)
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            state = load_file(path)
        else:
            state = read_weights(path)
        return VggFeatures(state, layer) if model == VGG else ResNetFeatures(state)
    except InputError:
        raise
    except Exception as error:  # safetensors has error types of its own.
        name = "VGG-19" if model == VGG else "ResNet-18"
        raise InputError(f"{path} cannot be used as {name} ({one_line(error)}). Name that of {model}.") from error


def _download(model: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(model, "model.safetensors"))
    except Exception as error:  # The hub's client raises many types.
        raise InputError(
            f"{model} could not be fetched ({type(error).__name__}). Install nodule-cad's 'perceptual' extra and "
            "check the network, name a copy with --vgg_weights, or leave the term out with --perceptual 0."
        ) from error
