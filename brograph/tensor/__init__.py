"""The values that users hold: `Tensor`, `Dim`, `Spec` and `State`, and how pending ones are computed."""
