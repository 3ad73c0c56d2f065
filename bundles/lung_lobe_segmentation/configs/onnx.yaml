# The --args_file for `python -m monai.bundle onnx_export`. Without it, the input's size is frozen.
use_trace: true
input_shape: [2, 2, 32, 32, 32]
converter_kwargs:
  dynamo: false  # torch.export cannot prove that halving and doubling a side gives it back.
  input_names: [image]
  output_names: [pred]
  dynamic_axes:
    image: {0: batch, 2: depth, 3: height, 4: width}
