"""Files of `torch.export.save` as sources. PyTorch is imported only when one is named."""

import zipfile

from brograph.cli.output import UserError
from brograph.programs.program import Program
from brograph.system.errors import FormatError
from brograph.system.mapping import refuse_lfs_pointer


def is_pt2(source: str) -> bool:
    return source.lower().endswith(".pt2")


def load_exported(source: str) -> Program:
    refuse_lfs_pointer(source)
    with open(source, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise FormatError(f"{source}: not a file of torch.export.save, which is a zip archive")
        try:
            from brograph.torch import export
        except ModuleNotFoundError as error:
            raise UserError(str(error)) from None
        import torch

        file.seek(0)
        try:
            exported = torch.export.load(file)
        except Exception as error:  # PyTorch has no one kind for a file that it cannot read.
            raise FormatError(f"{source}: PyTorch cannot load it: {error}") from None
    try:
        return export(exported)
    except (NotImplementedError, ValueError) as error:
        raise UserError(f"{source}: {error}") from None
