# For MONAI Deploy's bundle operator, after inference.json. It needs a real device, and hands on only the label map.
device: "$'cuda' if torch.cuda.is_available() else 'cpu'"
"+postprocessing#transforms":
  - _target_: nodule_cad.engines.clinical_steps.RefuseLimitedd
# It takes its one input and output from here. metadata.json lists the network's logits too.
_meta_:
  network_data_format:
    inputs: {image: {type: image, format: hounsfield, num_channels: 1}}
    outputs: {pred: {type: image, format: segmentation, num_channels: 1}}
