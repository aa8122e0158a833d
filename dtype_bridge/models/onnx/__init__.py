"""What a converted model computes while torch.onnx.export traces it."""
