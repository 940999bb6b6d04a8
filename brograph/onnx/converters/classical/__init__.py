"""The ops of `ai.onnx.ml`, in which scikit-learn's models are written."""
