"""Programs as ONNX, for devices that have only a graph compiler."""
