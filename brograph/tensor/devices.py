"""The one device, for the Array API standard's `device` arguments."""

CPU = "cpu"


def require_cpu(op: str, device: object) -> None:
    if device is not None and not (isinstance(device, str) and device == CPU):
        raise ValueError(f"{op}: device must be {CPU!r}, the only one, but got {device!r}")
