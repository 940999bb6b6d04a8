"""Single layers at drawn shapes, timed against ONNX Runtime to find where a kernel falls off a cliff."""
